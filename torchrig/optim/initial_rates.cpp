#include "torchrig/optim/initial_rates.h"

#include <torch/optim.h>

#include "torchrig/core/private_access.h"

namespace torchrig::detail {

template struct Expose<struct DefaultOptions, &torch::optim::Optimizer::defaults_>;

namespace {

using OptionsPointer = std::unique_ptr<torch::optim::OptimizerOptions>;

template <typename Options>
struct WithInitialRates : Options, InitialRates {
  explicit WithInitialRates(OptionsPointer options)
      : Options(static_cast<const Options&>(*options)), replaced(std::move(options)) {}

  // The program may hold a reference to these.
  OptionsPointer replaced;
};

template <typename Options>
void extend_if(OptionsPointer& defaults) {
  const torch::optim::OptimizerOptions& present = *defaults;
  if (typeid(present) == typeid(Options))
    defaults = std::make_unique<WithInitialRates<Options>>(std::move(defaults));
}

// A tensor keeps a weak reference to the accumulator of its last graph, which may have gone.
bool was_ever_in_a_graph(const at::Tensor& parameter) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(parameter);
  const auto refers = [](const auto& weak) {
    if constexpr (requires { weak.weak_use_count(); }) {
      return weak.weak_use_count() > 0;
    } else {
      return std::weak_ptr<void>().owner_before(weak);
    }
  };
  return meta != nullptr && refers(meta->grad_accumulator_);
}

bool may_have_stepped(torch::optim::Optimizer& optimizer) {
  const bool has_stepped = std::ranges::any_of(optimizer.state(), [](const auto& entry) {
    const auto* from_the_start = dynamic_cast<torch::optim::AdagradParamState*>(entry.second.get());
    return from_the_start == nullptr || from_the_start->step() > 0;
  });
  // SGD without momentum keeps no state. A lone group had the default rate.
  return has_stepped || std::ranges::any_of(optimizer.param_groups(), [&](const auto& group) {
           const auto* sgd = dynamic_cast<const torch::optim::SGDOptions*>(&group.options());
           return sgd != nullptr && (optimizer.param_groups().size() == 1 ||
                                     (sgd->momentum() == 0 &&
                                      std::ranges::any_of(group.params(), &was_ever_in_a_graph)));
         });
}

// For an optimizer whose first rates nobody saw.
std::optional<size_t> find_doubtful_rate(torch::optim::Optimizer& optimizer) {
  const auto& groups = optimizer.param_groups();
  for (size_t g = 0; g < groups.size(); ++g) {
    if (groups[g].options().get_lr() != optimizer.defaults().get_lr())
      return may_have_stepped(optimizer) ? std::optional(g) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

std::optional<double>& InitialRates::of_group(size_t group) {
  if (group >= rates.size()) rates.resize(group + 1);
  return rates[group];
}

InitialRates* recorded_initial_rates(torch::optim::Optimizer& optimizer) {
  return dynamic_cast<InitialRates*>((optimizer.*member_of(MemberTag<DefaultOptions>())).get());
}

InitialRates* initial_rates(torch::optim::Optimizer& optimizer) {
  namespace stock = torch::optim;
  OptionsPointer& defaults = optimizer.*member_of(MemberTag<DefaultOptions>());
  if (!defaults) return nullptr;
  for (const auto extend : {extend_if<stock::AdamWOptions>, extend_if<stock::AdamOptions>,
                            extend_if<stock::SGDOptions>, extend_if<stock::AdagradOptions>,
                            extend_if<stock::RMSpropOptions>, extend_if<stock::LBFGSOptions>}) {
    extend(defaults);
  }
  return dynamic_cast<InitialRates*>(defaults.get());
}

void note_untrained_rates(torch::optim::Optimizer& optimizer) {
  InitialRates* initial = initial_rates(optimizer);
  if (initial == nullptr || (initial->untrained.empty() && find_doubtful_rate(optimizer))) return;
  for (size_t g = initial->untrained.size(); g < optimizer.param_groups().size(); ++g)
    initial->untrained.push_back(optimizer.param_groups()[g].options().get_lr());
}

std::optional<size_t> find_changed_rate(torch::optim::Optimizer& optimizer) {
  InitialRates* initial = initial_rates(optimizer);
  const auto& groups = optimizer.param_groups();
  if (initial == nullptr || groups.empty()) return std::nullopt;
  if (initial->untrained.empty() && !initial->of_group(0)) return find_doubtful_rate(optimizer);
  for (size_t g = 0; g < std::min(groups.size(), initial->untrained.size()); ++g) {
    if (!initial->of_group(g) && groups[g].options().get_lr() != initial->untrained[g]) return g;
  }
  return std::nullopt;
}

void schedule_last_group(torch::optim::Optimizer& optimizer) {
  InitialRates* initial = recorded_initial_rates(optimizer);
  if (initial == nullptr || initial->schedule.expired()) return;
  auto& groups = optimizer.param_groups();
  const double rate = groups.back().options().get_lr();
  initial->of_group(groups.size() - 1) = rate;
  // The present factor is read from another group, where a resume has restored it too.
  for (size_t g = 0; g + 1 < groups.size(); ++g) {
    const double first = initial->of_group(g).value_or(0);
    if (first == 0) continue;
    groups.back().options().set_lr(rate * (groups[g].options().get_lr() / first));
    return;
  }
}

}  // namespace torchrig::detail
