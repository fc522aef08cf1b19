#include "torchrig/exported/exported.h"

#include <unordered_set>

#include <ATen/autocast_mode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/unset.h"
#include "torchrig/core/warnings.h"
#include "torchrig/exported/equal_programs.h"
#include "torchrig/exported/lora_layers.h"
#include "torchrig/exported/module_tree.h"
#include "torchrig/exported/native_package.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/exported/quantized_file.h"
#include "torchrig/module/key_matching.h"
#include "torchrig/module/share_files.h"

namespace torchrig {

using detail::fail;
using detail::quote;

// It has either `model` and `tree`, or `native`.
struct ExportedImpl::State {
  State(const std::filesystem::path& path, ExportedOptions given)
      : options(std::move(given)),
        programs(detail::open_programs(path, options.program)),
        is_folder(std::filesystem::is_directory(path)) {
    const detail::Pt2Archive& first = programs[0].archive;
    if (first.is_native() && !options.trust_native_code) {
      detail::fail_on(path,
                      "an AOTInductor package, which holds native code. If you trust its source as "
                      "you would a library's, set ExportedOptions::trust_native_code.");
    }
    const detail::NoInterception hidden;
    const c10::InferenceMode trainable(false);
    if (first.is_native()) {
      native = std::make_unique<detail::NativePackage>(first);
    } else {
      model = detail::read_model(programs, is_folder, options);
      for (const auto& program : programs)
        original_digests.merge(detail::read_original_digests(program.archive));
      recomputed.resize(model->layers->size());
    }
  }

  void require_graph(const char* method) const {
    if (native)
      fail(method,
           "() needs a graph, which an AOTInductor package has not. Load the .pt2 from "
           "torch.export.save.");
  }

  std::vector<std::string> method_names() const {
    if (native) return {"forward"};
    std::vector<std::string> names;
    std::ranges::transform(model->methods, std::back_inserter(names),
                           &detail::ExportedModel::Method::name);
    return names;
  }

  size_t main() const {
    if (native) return 0;
    if (const std::optional<size_t>& index = model->main) return *index;
    fail("The exported model has no forward(), but the methods ",
         detail::escape(detail::comma_list(method_names(), 20)),
         ". Call one through method(), or load one alone with ExportedOptions::program.");
  }

  size_t index_of(const std::string& name) const {
    const std::vector<std::string> names = method_names();
    size_t index = std::ranges::find(names, name) - names.begin();
    // PyTorch calls a file's main program "model".
    if (index == names.size() && (name == "forward" || name == "model")) index = main();
    if (index == names.size())
      fail("The exported model has no method ", quote(name), ", but ",
           detail::escape(detail::comma_list(names, 20)),
           ". Give torchrig.export() inputs for each.");
    return index;
  }

  // To describe, whether or not it could run in the present modes.
  const detail::Program& program_of(size_t index) const {
    const auto& method = model->methods[index];
    const auto* variant = method.find(tree->modes());
    return (variant != nullptr ? *variant : method.variants[0]).program;
  }

  c10::IValue call(size_t index, const detail::ExportedArguments& arguments) const {
    if (native) return native->run(arguments);
    std::vector<bool> modes = tree->modes();
    const auto& [program, limits] = model->methods[index].variant_for(modes);
    std::vector<c10::IValue> inputs =
        program.form().flatten(arguments, program.signature().inputs());
    const c10::Device device = tree->device_for(inputs);
    program.arrange(inputs);
    program.signature().check(inputs, [&](at::ScalarType dtype) {
      return dtype == tree->cast_dtype() || (at::autocast::is_autocast_available(device.type()) &&
                                             at::autocast::is_autocast_enabled(device.type()));
    });
    if (arguments.flat && arguments.flat->only_checks) return {};
    for (const detail::ModeLimit& limit : limits) {
      if (modes[limit.layer] == limit.training &&
          !has_warned[limit.training ? 1 : 0].exchange(true))
        rank_zero_warn(limit.message);
    }
    std::optional<detail::NoInterception> unguarded;
    if (tree->is_frozen()) {
      require_no_gradients(inputs);
      // The guard against writes would look at each operator, and the program makes none.
      if (!detail::is_in_intercept_scope() && !detail::any_is_unset()) unguarded.emplace();
    }
    std::vector<c10::IValue> all = tree->values(program.weights(), device);
    if (arguments.flat && arguments.flat->substitute) {
      for (c10::IValue& weight : all) arguments.flat->substitute(weight.toTensor());
    }
    std::ranges::move(inputs, std::back_inserter(all));
    try {
      all = program.run(std::move(all), device, std::move(modes), !tree->cast_dtype(),
                        lora ? lora->changes() : nullptr);
    } catch (const c10::Error& error) {
      explain_cast(error);
      throw;
    }
    return arguments.flat ? c10::ivalue::Tuple::create(std::move(all)) : program.form().build(all);
  }

  void change_lora(const ExportedImpl& module, const char* method,
                   const std::function<void(detail::LoraLayers&)>& change) {
    require_graph(method);
    if (tree->is_parametrized())
      fail(method, "() needs a module with no parametrized weight. Merge those first.");
    if (lora) return change(*lora);
    auto made = std::make_unique<detail::LoraLayers>(
        detail::VariantBase(detail::ModuleTree(module), detail::stated_weights_of(module)));
    change(*made);
    lora = std::move(made);
  }

  // As a server knows the model of that file: NAME.pt2, NAME/model.pt2 or NAME/VERSION/model.pt2.
  detail::Json as_served_base() const {
    const auto path = programs[0].archive.zip().file()->anchored_path().lexically_normal();
    if (path.stem() != "model") return {{"base", path.stem()}};
    const std::string folder = path.parent_path().filename();
    if (folder.find_first_not_of("0123456789") != std::string::npos) return {{"base", folder}};
    return {{"base", path.parent_path().parent_path().filename()}, {"base_version", folder}};
  }

  static void require_no_gradients(const std::vector<c10::IValue>& inputs) {
    for (const c10::IValue& input : inputs) {
      if (input.isTensor() && input.toTensor().requires_grad() && at::GradMode::is_enabled())
        fail(
            "A frozen program gives no gradients, but an input needs one. detach() that, or leave "
            "the program unfrozen, with requires_grad_(false) on its parameters.");
    }
  }

  // An index that is out of range, or a lack of memory, has an exception of its own.
  void explain_cast(const c10::Error& error) const {
    const std::optional<at::ScalarType> dtype = tree->cast_dtype();
    if (!dtype || typeid(error) != typeid(c10::Error) ||
        detail::kind_of(error) == Error::Kind::System)
      return;
    fail(detail::reason(error), "\nThe module was cast to ", detail::dtype_name(*dtype),
         ", but its program keeps the dtypes that its code named at export. Export it after "
         "model.to(torch.",
         detail::dtype_name(*dtype),
         "), or leave the weights as they were and call it under Autocast.");
  }

  ExportedOptions options;
  std::vector<detail::NamedProgram> programs;
  bool is_folder;
  std::unique_ptr<detail::NativePackage> native;
  std::shared_ptr<detail::ExportedModel> model;
  std::unique_ptr<detail::ExportedTree> tree;
  std::vector<bool> recomputed;
  std::map<uint64_t, uint64_t> original_digests;
  std::unique_ptr<detail::LoraLayers> lora;
  // For eval mode, and for training mode.
  mutable std::array<std::atomic<bool>, 2> has_warned{};
};

c10::IValue ExportedMethod::call(const detail::ExportedArguments& arguments) const {
  if (needs_wrapper_ && detail::interceptors_for_recomputation().empty())
    fail(
        "This method was taken with `->` from a wrapper, and is called outside it, where ranks "
        "would not work together. To keep one, write `model.method(name)`.");
  return module_->state_->call(index_, arguments);
}

const std::vector<ExportedValue>& ExportedMethod::inputs() const {
  const auto& state = *module_->state_;
  return state.native ? state.native->inputs() : state.program_of(index_).signature().inputs();
}

const std::vector<ExportedValue>& ExportedMethod::outputs() const {
  const auto& state = *module_->state_;
  return state.native ? state.native->outputs() : state.program_of(index_).signature().outputs();
}

std::string ExportedMethod::signature() const {
  std::string text;
  for (const auto& [title, values] :
       {std::pair("input  ", &inputs()), std::pair("output ", &outputs())}) {
    for (const ExportedValue& value : *values)
      text += detail::concat(title, detail::escape(value.name), ": ", value.describe(), '\n');
  }
  return text;
}

std::string ExportedMethod::graph() const {
  module_->state_->require_graph("graph");
  const auto& state = *module_->state_;
  const detail::Program& program = state.program_of(index_);
  return state.tree->is_frozen() ? program.compiled_text(state.tree->modes()) : program.text();
}

ExportedImpl::ExportedImpl(const std::filesystem::path& path, const ExportedOptions& options)
    : ExportedImpl(std::make_unique<State>(path, options)) {}

ExportedImpl::ExportedImpl(std::unique_ptr<State> state)
    : DescribedLayer(state->model ? (*state->model->layers)[0].class_name : "Exported"),
      state_(std::move(state)) {
  if (state_->native) {
    eval();
  } else {
    state_->tree = std::make_unique<detail::ExportedTree>(*this, *state_->model, state_->options,
                                                          state_->programs[0].archive);
  }
  // A pool may have thousands of these.
  for (const auto& program : state_->programs) {
    if (!state_->options.load_weights) program.archive.zip().file()->rest();
  }
}

ExportedImpl::~ExportedImpl() = default;

c10::IValue ExportedImpl::call(const detail::ExportedArguments& arguments) const {
  return state_->call(state_->main(), arguments);
}

ExportedMethod ExportedImpl::method(const std::string& name) const {
  ExportedMethod method(*this, state_->index_of(name));
  method.owner_ = weak_from_this().lock();
  method.needs_wrapper_ = !detail::interceptors_for_recomputation().empty();
  return method;
}

std::vector<std::string> ExportedImpl::method_names() const {
  return state_->method_names();
}

const std::vector<ExportedValue>& ExportedImpl::inputs() const {
  return ExportedMethod(*this, state_->main()).inputs();
}

const std::vector<ExportedValue>& ExportedImpl::outputs() const {
  return ExportedMethod(*this, state_->main()).outputs();
}

std::string ExportedImpl::signature() const {
  return ExportedMethod(*this, state_->main()).signature();
}

std::vector<at::Tensor> ExportedImpl::parameters(bool recurse) const {
  std::vector<at::Tensor> all = Module::parameters(recurse);
  std::unordered_set<const void*> seen;
  std::erase_if(
      all, [&](const at::Tensor& one) { return !seen.insert(one.unsafeGetTensorImpl()).second; });
  return all;
}

torch::nn::Module& ExportedImpl::submodule(const std::string& name) {
  state_->require_graph("submodule");
  const auto index = state_->model->layers->find(name);
  if (!index)
    fail("The exported program has no submodule ", quote(name),
         ". summary() lists those that it has.");
  return state_->tree->layer(*index);
}

Exported ExportedImpl::freeze() {
  if (state_->tree && !state_->tree->is_frozen()) {
    const std::vector<bool> in_eval(state_->model->layers->size());
    std::vector<size_t> state;
    for (const auto& method : state_->model->methods)
      std::ranges::copy(method.variant_for(in_eval).program.written(in_eval),
                        std::back_inserter(state));
    state_->tree->freeze(state);
  }
  const auto owner = weak_from_this().lock();
  return {std::shared_ptr<ExportedImpl>(owner, this)};
}

bool ExportedImpl::is_frozen() const {
  return state_->native || state_->tree->is_frozen();
}

void ExportedImpl::recompute(const std::string& name) {
  state_->require_graph("recompute");
  const detail::Layers& layers = *state_->model->layers;
  std::vector<bool> chosen(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    chosen[i] = i == 0 ? name.empty() : detail::is_listed({name}, layers[i].name);
    if (chosen[i]) state_->recomputed[i] = true;
  }
  bool runs_one = false;
  for (auto& method : state_->model->methods) {
    for (auto& variant : method.variants) {
      runs_one = runs_one || variant.program.runs_any(chosen);
      variant.program = variant.program.recomputing(state_->recomputed);
    }
  }
  if (!runs_one)
    fail("The exported program runs no submodule ", quote(name),
         ". summary() lists those that it has.");
}

void ExportedImpl::parametrize(const std::string& name, detail::ExportedTree::Function function) {
  state_->require_graph("parametrize");
  if (state_->lora) fail("parametrize() needs a module with no adapter. Load the program again.");
  state_->tree->parametrize(name, std::move(function));
}

void ExportedImpl::merge_parametrizations() {
  state_->require_graph("merge_parametrizations");
  state_->tree->merge_parametrizations();
}

void ExportedImpl::add_lora(const LoraOptions& options) {
  state_->change_lora(*this, "add_lora", [&](detail::LoraLayers& lora) { lora.add(options); });
}

void ExportedImpl::load_lora(const std::filesystem::path& folder, const VariantOptions& options) {
  state_->change_lora(*this, "load_lora",
                      [&](detail::LoraLayers& lora) { lora.load(folder, options); });
}

void ExportedImpl::save_lora(const std::filesystem::path& folder, const std::string& base) const {
  if (!state_->lora) fail("The module has no adapter to save. Call add_lora() first.");
  state_->lora->save(folder,
                     base.empty() ? state_->as_served_base() : detail::Json{{"base", base}});
}

void ExportedImpl::save_program(const std::filesystem::path& path) const {
  state_->require_graph("save_program");
  const at::NoGradGuard no_grad;
  const NamedTensors values = state_->tree->values_to_store(
      state_->lora ? state_->lora->merged() : std::unordered_map<const void*, at::Tensor>());
  detail::write_with_shares(values, [&](const detail::ValuesOf& values_of) {
    write_programs(state_->programs, state_->is_folder, values, values_of, path);
  });
}

detail::ExportedFacts detail::facts_of(const ExportedImpl& module, at::Device device,
                                       const std::string& method) {
  const ExportedImpl::State& state = *module.state_;
  state.require_graph("facts_of");
  const std::vector<bool> modes = state.tree->modes();
  const Program& program = state.model->methods[state.index_of(method)].variant_for(modes).program;
  const ProgramFacts stated = program.facts(modes);
  ExportedFacts facts{{}, {}, stated.why_rows_may_mix, stated.skips_padding && device.is_cpu()};
  for (const size_t weight : stated.written)
    facts.written.push_back(state.tree->tensor(weight, device));
  if (device.is_meta()) return facts;
  for (const size_t weight : program.weights()) {
    if (state.model->weights[weight].role == Draft::Role::Constant)
      facts.constants.push_back(state.tree->tensor(weight, device));
  }
  for (const c10::IValue& value : program.constants().on(device)) {
    if (value.isTensor() && value.toTensor().defined()) facts.constants.push_back(value.toTensor());
  }
  return facts;
}

detail::StatedWeights detail::stated_weights_of(const ExportedImpl& module) {
  const ExportedImpl::State& state = *module.state_;
  state.require_graph("add_variant");
  StatedWeights stated{{}, {}, state.original_digests};
  for (const auto& weight : state.model->weights) {
    if (const auto& depth = weight.payload.quantized_along)
      stated.quantized_along.emplace(weight.payload.stored.name, *depth);
  }
  const std::vector<bool> modes = state.tree->modes();
  for (const auto& method : state.model->methods) {
    const auto* found = method.find(modes);
    if (found == nullptr) continue;
    StatedWeights::Method& own = stated.methods.emplace_back(method.name);
    for (const ExportedValue& output : found->program.signature().outputs())
      own.outputs.push_back(output.name);
    const std::vector<WeightUse> uses = found->program.weight_uses(modes);
    for (size_t i = 0; i < uses.size(); ++i)
      own.uses[state.tree->name_of(found->program.weights()[i])].add(uses[i]);
  }
  return stated;
}

std::vector<std::string> detail::weight_order_of(const ExportedImpl& module) {
  const ExportedImpl::State& state = *module.state_;
  if (state.native) return {};
  std::vector<size_t> methods{state.model->main.value_or(0)};
  for (size_t i = 0; i < state.model->methods.size(); ++i) {
    if (i != methods[0]) methods.push_back(i);
  }
  std::vector<std::string> names;
  std::unordered_set<size_t> seen;
  for (const size_t method : methods) {
    for (const size_t weight : state.program_of(method).weight_order()) {
      if (seen.insert(weight).second) names.push_back(state.tree->name_of(weight));
    }
  }
  return names;
}

Exported load_exported(const std::filesystem::path& path, const ExportedOptions& options) {
  return {std::make_shared<ExportedImpl>(path, options)};
}

}  // namespace torchrig
