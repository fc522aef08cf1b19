#include "torchrig/optim/ema.h"

#include <ATen/ATen.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/module/tree.h"

namespace torchrig {
namespace {

double checked_decay(double decay) {
  if (!(decay >= 0 && decay <= 1))
    detail::fail("An Ema's decay is ", decay, ". Use one from 0 to 1, such as 0.999.");
  return decay;
}

bool is_averaged(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// What this rank has of a tensor.
at::Tensor own_values(const at::Tensor& tensor) {
  const auto share = detail::Share::of(tensor);
  return share ? share->values() : tensor;
}

void set_own_values(const at::Tensor& tensor, const at::Tensor& values) {
  const auto share = detail::Share::of(tensor);
  (share ? share->values_to_write() : tensor).copy_(values);
}

// Other ranks may read what this one writes, so with `holders` all meet before and after.
void write_in_step(detail::Holders* holders, const std::function<void()>& write) {
  if (holders == nullptr) return write();
  constexpr const char* kCall = "Ema::apply() of a fully sharded model";
  holders->together(kCall, [] {});
  holders->together(kCall, write);
}

at::Tensor first_average(const at::Tensor& weight) {
  const c10::InferenceMode persistent(false);
  if (detail::Share::of(weight))
    return detail::sharded_like(weight, first_average(own_values(weight)));
  const at::ScalarType dtype = weight.scalar_type();
  return weight.detach().to(weight.is_floating_point() && dtype != at::kDouble ? at::kFloat : dtype,
                            false, /*copy=*/true);
}

}  // namespace

// `entries` has one for each slot of the module's tree. Tied slots have one average, and the first
// of them stands for all.
struct Ema::State {
  struct Entry {
    std::string name;
    size_t first;
    at::Tensor average;  // Undefined for what is left out.
  };
  struct Pair {
    at::Tensor weight;
    at::Tensor average;
    bool is_buffer;
  };

  ModuleView module;
  double first_decay;
  std::optional<double> changed_decay = {};
  std::shared_ptr<torch::nn::Module> mirror = std::make_shared<torch::nn::Module>();
  std::vector<Entry> entries = {};
  // In a Scope, each weight with a copy of its own values.
  std::optional<std::vector<std::pair<at::Tensor, at::Tensor>>> aside = {};
  // Set in a Scope, if the module is fully sharded.
  std::shared_ptr<detail::Holders> holders = nullptr;

  // An average follows its weight to another device, and starts anew if that takes another shape.
  std::vector<Pair> pairs(const char* caller) const {
    if (aside) {
      detail::fail("Ema::", caller,
                   "() was called while the module has the averages. End the scope of apply().");
    }
    const detail::ModuleTree tree(module);
    if (!std::ranges::equal(tree.slots, entries, [](const auto& slot, const Entry& entry) {
          return slot.name == entry.name && slot.first == entry.first;
        })) {
      detail::fail(
          "The module's names or ties have changed since its Ema was made. Make it afterwards.");
    }
    std::vector<Pair> all;
    for (size_t i = 0; i < entries.size(); ++i) {
      const at::Tensor& average = entries[i].average;
      const at::Tensor& weight = tree.slots[i].tensor;
      if (entries[i].first != i || !average.defined()) continue;
      detail::require_changeable(weight, entries[i].name);
      if (!detail::Share::of(average))
        detail::require_unsharded(weight, entries[i].name, "Make its Ema after fully_shard().");
      const c10::InferenceMode persistent(false);
      if (average.sizes() != weight.sizes()) detail::replace_data(average, first_average(weight));
      if (average.device() != weight.device())
        detail::replace_data(average, average.to(weight.device()));
      all.push_back({weight, average, !tree.slots[i].is_parameter});
    }
    return all;
  }
};

Ema::Ema(const ModuleView& module, double decay, Only only)
    : state_(std::make_shared<State>(State{module, checked_decay(decay)})) {
  const detail::ModuleTree tree(module);
  std::vector<std::shared_ptr<torch::nn::Module>> mirrors{state_->mirror};
  for (size_t n = 1; n < tree.nodes.size(); ++n) {
    mirrors.push_back(mirrors[tree.nodes[n].parent]->register_module(
        tree.nodes[n].key, std::make_shared<torch::nn::Module>()));
  }
  const std::vector<bool> chosen = tree.chosen(only);
  auto& entries = state_->entries;
  for (const auto& slot : tree.slots) {
    at::Tensor average = slot.first < entries.size() ? entries[slot.first].average : at::Tensor();
    if (slot.first == entries.size() && chosen[slot.first] && slot.is_persistent &&
        slot.tensor.layout() == at::kStrided) {
      if (slot.tensor.is_meta())
        detail::fail(detail::quote(slot.name), " has no values yet. Make the Ema after load().");
      average = first_average(slot.tensor);
    }
    if (average.defined()) mirrors[slot.node]->register_buffer(slot.key, average);
    entries.push_back({slot.name, slot.first, average});
  }
}

void Ema::set_decay(double decay) {
  state_->changed_decay = checked_decay(decay);
}

std::optional<double>& detail::changed_decay(const Ema& ema) {
  return ema.state_->changed_decay;
}

void Ema::update() {
  const detail::NoInterception hidden;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> weights;
  const double share = 1 - state_->changed_decay.value_or(state_->first_decay);
  for (const auto& [of_module, of_mirror, is_buffer] : state_->pairs("update")) {
    const at::Tensor weight = own_values(of_module);
    const at::Tensor average = own_values(of_mirror);
    if (!is_averaged(weight)) {
      average.copy_(weight);
    } else if (is_buffer) {
      // A mask has infinities, whose average would be NaN.
      const at::Tensor wide = weight.to(average.scalar_type());
      const at::Tensor mixed = average.lerp(wide, share);
      average.copy_(at::where(mixed.isnan(), wide, mixed));
    } else if (weight.dtype() != average.dtype()) {
      average.lerp_(weight.to(average.scalar_type()), share);
    } else {
      averages.push_back(average);
      weights.push_back(weight);
    }
  }
  if (!averages.empty()) at::_foreach_lerp_(averages, weights, share);
}

void Ema::reset() {
  const at::NoGradGuard no_grad;
  for (const auto& pair : state_->pairs("reset"))
    set_own_values(pair.average, own_values(pair.weight));
}

Ema::Scope Ema::apply() {
  return Scope(state_);
}

bool Ema::is_applied() const {
  return state_->aside.has_value();
}

ModuleView Ema::averages() const {
  return state_->mirror;
}

Ema::Scope::Scope(std::shared_ptr<State> state) : state_(std::move(state)) {
  const std::vector<State::Pair> pairs = state_->pairs("apply");
  const detail::NoInterception hidden;
  const c10::InferenceMode any_target;
  std::vector<std::pair<at::Tensor, at::Tensor>> own;
  own.reserve(pairs.size());
  std::vector<at::Tensor> weights;
  for (const auto& pair : pairs) {
    own.emplace_back(pair.weight, own_values(pair.weight).clone());
    weights.push_back(pair.weight);
  }
  state_->holders = detail::holders_of(weights);
  size_t changed = 0;
  try {
    write_in_step(state_->holders.get(), [&] {
      for (; changed < pairs.size(); ++changed)
        set_own_values(pairs[changed].weight, own_values(pairs[changed].average));
    });
  } catch (...) {
    for (size_t i = 0; i < changed; ++i) set_own_values(own[i].first, own[i].second);
    throw;
  }
  state_->aside = std::move(own);
}

Ema::Scope::~Scope() {
  const auto aside = std::exchange(state_->aside, std::nullopt);
  if (!aside) return;
  const detail::NoInterception hidden;
  const c10::InferenceMode any_target;
  const auto warn_of = [](const std::exception& error) {
    warn("A weight could not be put back after Ema::apply(). " + detail::reason(error));
  };
  try {
    write_in_step(std::exchange(state_->holders, nullptr).get(), [&] {
      for (const auto& [weight, own] : *aside) {
        try {
          set_own_values(weight, own);
        } catch (const std::exception& error) {
          warn_of(error);
        }
      }
    });
  } catch (const std::exception& error) {
    warn_of(error);
  }
}

}  // namespace torchrig
