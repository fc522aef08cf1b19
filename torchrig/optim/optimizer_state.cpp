#include "torchrig/optim/optimizer_state.h"

#include <torch/optim.h>
#include <torch/serialize.h>

#include "torchrig/core/tensors.h"
#include "torchrig/optim/initial_rates.h"

namespace torchrig::detail {
namespace {

namespace stock = torch::optim;

// Calls `visit(name, field)` for each field of a stock options or state class, by Python's name.
template <typename Holder, typename Visit>
void for_each_field(Holder& holder, const Visit& visit) {
#define TORCHRIG_FIELD(name) \
  if constexpr (requires { holder.name(); }) visit(#name, holder.name())
  TORCHRIG_FIELD(lr);
  TORCHRIG_FIELD(betas);
  TORCHRIG_FIELD(momentum);
  TORCHRIG_FIELD(dampening);
  TORCHRIG_FIELD(alpha);
  TORCHRIG_FIELD(lr_decay);
  TORCHRIG_FIELD(eps);
  TORCHRIG_FIELD(weight_decay);
  TORCHRIG_FIELD(initial_accumulator_value);
  TORCHRIG_FIELD(amsgrad);
  TORCHRIG_FIELD(nesterov);
  TORCHRIG_FIELD(centered);
  TORCHRIG_FIELD(step);
  TORCHRIG_FIELD(exp_avg);
  TORCHRIG_FIELD(exp_avg_sq);
  TORCHRIG_FIELD(max_exp_avg_sq);
  TORCHRIG_FIELD(square_avg);
  TORCHRIG_FIELD(momentum_buffer);
  TORCHRIG_FIELD(grad_avg);
  TORCHRIG_FIELD(sum);
#undef TORCHRIG_FIELD
}

bool came_later(std::string_view option) {
  return option == "amsgrad" || option == "nesterov" || option == "centered" ||
         option == "initial_accumulator_value";
}

template <typename Options, typename State>
struct StockKind {
  using ParameterState = State;

  static Dict export_options(stock::OptimizerParamGroup& group) {
    Dict dict = make_dict();
    for_each_field(static_cast<Options&>(group.options()),
                   [&](const char* name, auto& value) { dict.insert(name, value); });
    return dict;
  }

  static Dict export_state(stock::OptimizerParamState& state, const at::Tensor& parameter,
                           const StateMap& map) {
    Dict dict = make_dict();
    for_each_field(static_cast<State&>(state), [&]<typename Field>(const char* name, Field& value) {
      if constexpr (std::is_same_v<Field, at::Tensor>) {
        if (value.defined()) dict.insert(name, map(parameter, value));
      } else {
        // Python keeps the count in a float32 tensor, which is exact only this far.
        dict.insert(name, at::scalar_tensor(value, value <= (1 << 24) ? at::kFloat : at::kDouble));
      }
    });
    return dict;
  }

  static std::unique_ptr<stock::OptimizerOptions> import_options(
      const stock::OptimizerParamGroup& group, const c10::IValue& saved) {
    auto options = std::make_unique<Options>(static_cast<const Options&>(group.options()));
    for_each_field(*options, [&]<typename Field>(const char* name, Field& value) {
      if constexpr (std::is_arithmetic_v<Field>) {
        // As in Python, an option that is newer than the state is off.
        const bool is_newer = lookup(saved, name).isNone() && came_later(name);
        value = is_newer ? Field() : static_cast<Field>(number_at(saved, name));
      } else {
        const auto pair = items_of(lookup(saved, name), name);
        if (pair.size() != 2) fail("The saved state's ", quote(name), " is not a pair.");
        value = {number_of(pair[0], name), number_of(pair[1], name)};
      }
    });
    if (lookup(saved, "maximize") == c10::IValue(true)) {
      fail(
          "The state was saved with maximize=True, which LibTorch lacks. Negate the loss instead.");
    }
    const bool decoupled = std::is_same_v<Options, stock::AdamWOptions>;
    if (lookup(saved, "decoupled_weight_decay") == c10::IValue(!decoupled) &&
        options->weight_decay() != 0) {
      fail("The state is that of ", decoupled ? "Adam" : "AdamW", ". Load it into that optimizer.");
    }
    return options;
  }

  static std::unique_ptr<stock::OptimizerParamState> import_state(const c10::IValue& saved,
                                                                  const at::Tensor& parameter,
                                                                  const StateMap& map) {
    auto state = std::make_unique<State>();
    bool has_tensor = false;
    for_each_field(*state, [&]<typename Field>(const char* name, Field& value) {
      if constexpr (!std::is_same_v<Field, at::Tensor>) {
        value = std::llround(number_at(saved, name));
      } else if (const c10::IValue entry = lookup(saved, name); entry.isTensor()) {
        value = map(parameter, saved_for(parameter, entry.toTensor(), name));
        has_tensor = true;
      }
    });
    return has_tensor ? std::move(state) : nullptr;
  }
};

// Calls `use` with the StockKind of the optimizer, and returns whether it has one.
template <typename Use>
bool with_stock_kind(const stock::Optimizer& optimizer, const Use& use) {
  const std::type_info& type = typeid(optimizer);
  const auto attempt = [&](const std::type_info& candidate, auto kind) {
    if (type == candidate) use(kind);
    return type == candidate;
  };
  return attempt(typeid(stock::AdamW), StockKind<stock::AdamWOptions, stock::AdamWParamState>()) ||
         attempt(typeid(stock::Adam), StockKind<stock::AdamOptions, stock::AdamParamState>()) ||
         attempt(typeid(stock::SGD), StockKind<stock::SGDOptions, stock::SGDParamState>()) ||
         attempt(typeid(stock::Adagrad),
                 StockKind<stock::AdagradOptions, stock::AdagradParamState>()) ||
         attempt(typeid(stock::RMSprop),
                 StockKind<stock::RMSpropOptions, stock::RMSpropParamState>());
}

// A user's options class need not have a learning rate.
c10::IValue learning_rate(const stock::OptimizerParamGroup& group) {
  try {
    return group.options().get_lr();
  } catch (const c10::Error&) {
    return {};
  }
}

// None for a group that has none.
c10::IValue initial_rate(stock::Optimizer& optimizer, size_t group) {
  InitialRates* initial = recorded_initial_rates(optimizer);
  return initial != nullptr ? c10::IValue(initial->of_group(group)) : c10::IValue();
}

std::optional<double> saved_initial_rate(const c10::IValue& saved) {
  return saved.isNone() ? std::nullopt : std::optional(number_of(saved, "initial_lr"));
}

// A state from before any schedule leaves those that there are.
void set_initial_rates(stock::Optimizer& optimizer,
                       const std::vector<std::optional<double>>& rates) {
  for (size_t g = 0; g < rates.size(); ++g) {
    if (InitialRates* initial = rates[g] ? initial_rates(optimizer) : nullptr)
      initial->of_group(g) = rates[g];
  }
}

at::Device device_of(const stock::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) return group.params()[0].device();
  }
  return at::kCPU;
}

Dict export_opaque(stock::Optimizer& optimizer) {
  // LBFGS cannot save its own scratch list, which has undefined tensors. It makes that list anew.
  for (auto& entry : optimizer.state()) {
    if (auto* lbfgs = dynamic_cast<stock::LBFGSParamState*>(entry.second.get()))
      lbfgs->al(std::nullopt);
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream out;
  archive.save_to(out);
  std::string bytes = std::move(out).str();
  torch::serialize::InputArchive written;
  written.load_from(bytes.data(), bytes.size(), at::kCPU);
  if (!optimizer.state().empty() && written.keys().empty()) {
    fail(class_of(optimizer), " has state, but saves none. Override its save() and load().");
  }
  List rates = make_list();
  List initial = make_list();
  for (const auto& group : optimizer.param_groups()) {
    initial.push_back(initial_rate(optimizer, rates.size()));
    rates.push_back(learning_rate(group));
  }
  return make_dict(
      {{"archive", at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone()},
       {"lr", rates},
       {"initial_lr", initial},
       {"device", device_of(optimizer).str()}});
}

void import_opaque(stock::Optimizer& optimizer, const c10::IValue& state) {
  const auto rates = items_of(lookup(state, "lr"), "lr");
  if (!lookup(state, "archive").isTensor() || rates.size() != optimizer.param_groups().size()) {
    fail("The saved state is not that of this ", class_of(optimizer), '.');
  }
  std::vector<std::optional<double>> initial;
  if (const c10::IValue saved = lookup(state, "initial_lr"); !saved.isNone())
    std::ranges::transform(items_of(saved, "initial_lr"), std::back_inserter(initial),
                           saved_initial_rate);
  const at::Tensor bytes = plain_cpu(lookup(state, "archive").toTensor());
  torch::serialize::InputArchive archive;
  // Tensors go back to the device that they were saved from, which may be another rank's. They can
  // only be sent elsewhere all together.
  const at::Device device = device_of(optimizer);
  const c10::IValue saved_on = lookup(state, "device");
  const bool stays =
      saved_on.isString() ? saved_on.toStringRef() == device.str() : device.index() == 0;
  archive.load_from(static_cast<const char*>(bytes.data_ptr()), bytes.nbytes(),
                    stays ? std::nullopt : std::optional(device));
  optimizer.load(archive);
  set_initial_rates(optimizer, initial);
  for (size_t g = 0; g < rates.size(); ++g) {
    if (rates[g].isDouble()) optimizer.param_groups()[g].options().set_lr(rates[g].toDouble());
  }
}

template <typename Kind>
void import_stock(stock::Optimizer& optimizer, const c10::IValue& state, const StateMap& map) {
  auto& groups = optimizer.param_groups();
  const auto saved_groups = items_of(lookup(state, "param_groups"), "param_groups");
  if (saved_groups.size() != groups.size()) {
    fail("The saved state has ", saved_groups.size(), " parameter groups, but the optimizer has ",
         groups.size(), ". Build it with the same groups.");
  }
  std::vector<std::unique_ptr<stock::OptimizerOptions>> options;
  std::vector<std::optional<double>> initial;
  std::remove_reference_t<decltype(optimizer.state())> states;
  for (size_t g = 0; g < groups.size(); ++g) {
    const auto ids = items_of(lookup(saved_groups[g], "params"), "params");
    const auto& parameters = groups[g].params();
    if (ids.size() != parameters.size()) {
      fail("Group ", g, " of the saved state has ", ids.size(),
           " parameters, but the optimizer's has ", parameters.size(),
           ". Give it the same parameters.");
    }
    options.push_back(Kind::import_options(groups[g], saved_groups[g]));
    initial.push_back(saved_initial_rate(lookup(saved_groups[g], "initial_lr")));
    for (size_t i = 0; i < ids.size(); ++i) {
      const c10::IValue saved = lookup(lookup(state, "state"), ids[i]);
      if (!saved.isGenericDict() || saved.toGenericDict().empty()) continue;
      if (auto made = Kind::import_state(saved, parameters[i], map)) {
        states[parameters[i].unsafeGetTensorImpl()] = std::move(made);
      }
    }
  }
  for (size_t g = 0; g < groups.size(); ++g) groups[g].set_options(std::move(options[g]));
  set_initial_rates(optimizer, initial);
  optimizer.state() = std::move(states);
}

}  // namespace

at::Tensor saved_for(const at::Tensor& parameter, const at::Tensor& saved, const char* name) {
  if (saved.sizes() != parameter.sizes()) {
    fail("A saved ", quote(name), " has shape ", saved.sizes(), ", but its parameter's is ",
         parameter.sizes(), ". Give the optimizer the same parameters, in the same order.");
  }
  return saved.is_sparse() ? saved.to_dense() : saved;
}

at::Tensor copy_laid_out_like(const at::Tensor& parameter, const at::Tensor& saved,
                              at::ScalarType dtype) {
  return at::empty_like(parameter, dtype).detach().copy_(saved);
}

Dict export_optimizer(torch::optim::Optimizer& optimizer, const StateMap& map) {
  const Dict states = make_dict();
  const List groups = make_list();
  const bool is_stock = with_stock_kind(optimizer, [&]<typename Kind>(Kind) {
    int64_t id = 0;
    for (auto& group : optimizer.param_groups()) {
      const List ids = make_list();
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
        if (found != optimizer.state().end())
          states.insert(id, Kind::export_state(*found->second, parameter, map));
        ids.push_back(id++);
      }
      const Dict options = Kind::export_options(group);
      if (const c10::IValue rate = initial_rate(optimizer, groups.size()); !rate.isNone())
        options.insert("initial_lr", rate);
      options.insert("params", ids);
      groups.push_back(options);
    }
  });
  const Dict result = is_stock ? make_dict({{"state", states}, {"param_groups", groups}})
                               : export_opaque(optimizer);
  result.insert("class", class_of(optimizer));
  return result;
}

void import_optimizer(torch::optim::Optimizer& optimizer, const c10::IValue& state,
                      const StateMap& map) {
  if (const auto saved = lookup(state, "class");
      saved.isString() && saved.toStringRef() != class_of(optimizer)) {
    fail("The saved state is that of ", quote(saved.toStringRef()), ", but the optimizer is ",
         class_of(optimizer), '.');
  }
  const at::NoGradGuard no_grad;
  if (!with_stock_kind(optimizer,
                       [&]<typename Kind>(Kind) { import_stock<Kind>(optimizer, state, map); })) {
    import_opaque(optimizer, state);
  }
}

std::function<void()> set_stock_state_aside(torch::optim::Optimizer& optimizer) {
  if (!is_first_order(optimizer)) {
    c10::IValue before;
    try {
      before = export_opaque(optimizer);
    } catch (const std::exception&) {
      // A class's save() may need a first step.
      return [&optimizer] {
        fail("The state of ", class_of(optimizer), " could not be read beforehand.");
      };
    }
    return [&optimizer, before] {
      optimizer.state().clear();
      import_opaque(optimizer, before);
    };
  }
  struct Aside {
    std::remove_reference_t<decltype(optimizer.state())> states;
    std::vector<std::unique_ptr<stock::OptimizerOptions>> options;
    std::vector<std::optional<double>> initial_rates;
  };
  const auto aside = std::make_shared<Aside>();
  for (const auto& group : optimizer.param_groups())
    aside->options.push_back(group.options().clone());
  if (const InitialRates* initial = recorded_initial_rates(optimizer))
    aside->initial_rates = initial->rates;
  aside->states.swap(optimizer.state());
  return [&optimizer, aside] {
    aside->states.swap(optimizer.state());
    for (size_t g = 0; g < aside->options.size(); ++g)
      optimizer.param_groups()[g].set_options(std::move(aside->options[g]));
    if (InitialRates* initial = recorded_initial_rates(optimizer))
      initial->rates = aside->initial_rates;
  };
}

void change_state_tensors(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                          const std::function<at::Tensor(const at::Tensor&)>& change) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return;
  with_stock_kind(optimizer, [&]<typename Kind>(Kind) {
    for_each_field(static_cast<typename Kind::ParameterState&>(*found->second),
                   [&]<typename Field>(const char* /*name*/, Field& value) {
                     if constexpr (std::is_same_v<Field, at::Tensor>) {
                       if (value.defined()) value = change(value);
                     }
                   });
  });
}

std::string class_of(const stock::Optimizer& optimizer) {
  const std::string name = c10::demangle(typeid(optimizer).name());
  return name.substr(name.rfind(':') + 1);
}

bool is_first_order(const torch::optim::Optimizer& optimizer) {
  return with_stock_kind(optimizer, [](auto /*kind*/) {});
}

std::string describe_optimizer(torch::optim::Optimizer& optimizer) {
  std::string text = class_of(optimizer);
  size_t index = 0;
  for (auto& group : optimizer.param_groups()) {
    Dict options = make_dict({{"lr", learning_rate(group)}});
    with_stock_kind(optimizer, [&]<typename Kind>(Kind) { options = Kind::export_options(group); });
    text += concat("\n  group ", index++, ": ", group.params().size(), " tensors");
    for (const auto& entry : options) {
      const c10::IValue& value = entry.value();
      text += concat(", ", entry.key().toStringRef(), '=');
      if (value.isTuple()) {
        const auto& pair = value.toTupleRef().elements();
        text += concat('(', pair[0].toDouble(), ", ", pair[1].toDouble(), ')');
      } else {
        text += value.isDouble() ? concat(value.toDouble()) : concat(value);
      }
    }
  }
  return text;
}

}  // namespace torchrig::detail
