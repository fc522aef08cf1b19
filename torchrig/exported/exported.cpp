#include "torchrig/exported/exported.h"

#include <unordered_set>

#include <ATen/autocast_mode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"
#include "torchrig/exported/native_package.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/exported/program.h"
#include "torchrig/exported/signature.h"
#include "torchrig/io/formats.h"
#include "torchrig/module/evaluation.h"
#include "torchrig/module/key_matching.h"
#include "torchrig/module/share_files.h"

namespace torchrig {
namespace {

using detail::fail;
using detail::Json;
using detail::Pt2Archive;
using detail::quote;

Pt2Archive open_archive(const std::filesystem::path& path, const std::string& program) {
  const auto file = std::make_shared<const detail::InputFile>(path);
  if (detail::sniff(*file) == detail::Format::Zip) {
    if (detail::ZipArchive zip(file); Pt2Archive::is_in(zip))
      return Pt2Archive(std::move(zip), program);
  }
  detail::fail_on(path,
                  "not a file from torch.export.save. Load weights into a module with load(), and "
                  "TorchScript with torch::jit::load().");
}

detail::CallForm read_form(const Json& program, const Pt2Archive& archive) {
  const Json& module = program.at("graph_module");
  const Json& call = module.at("module_call_graph").at(0).at("signature");
  const Json named_tuples = module.value("treespec_namedtuple_fields", Json::object());
  const Json names = call.value("forward_arg_names", Json());
  return {detail::Structure::parse(call.at("in_spec"), named_tuples, archive),
          names.is_null() ? std::vector<std::string>() : names.get<std::vector<std::string>>(),
          detail::Structure::parse(call.at("out_spec"), named_tuples, archive), archive};
}

}  // namespace

// It has either `traced` or `native`.
struct ExportedImpl::State {
  // A program with a graph, as the archive has it.
  struct Traced {
    Traced(const Json& json, const Pt2Archive& archive)
        : form(read_form(json, archive)),
          program(json, archive),
          signature(json, form.input_names(), form.output_names(), archive) {}

    detail::CallForm form;
    detail::Program program;
    detail::Signature signature;
  };

  using Function = std::function<at::Tensor(const at::Tensor&)>;

  // Where one of the program's weights is registered. tie() may give a parameter another tensor.
  struct Place {
    const detail::DescribedLayer* layer;
    size_t parameter = 0;
    at::Tensor buffer = {};

    const at::Tensor& tensor() const {
      return buffer.defined() ? buffer : layer->parameter_at(parameter);
    }
  };

  State(const std::filesystem::path& path, const ExportedOptions& options)
      : archive(open_archive(path, options.program)), loads_weights(options.load_weights) {
    if (archive.is_native() && !options.trust_native_code) {
      detail::fail_on(path,
                      "an AOTInductor package, which holds native code. If you trust its source as "
                      "you would a library's, set ExportedOptions::trust_native_code.");
    }
    const detail::NoInterception hidden;
    const c10::InferenceMode trainable(false);
    if (archive.is_native()) {
      native = std::make_unique<detail::NativePackage>(archive);
    } else {
      traced = archive.expecting_schema(
          [&] { return std::make_unique<Traced>(archive.read_program(), archive); });
    }
  }

  Traced& require_graph(const char* method) const {
    if (!traced)
      fail(method,
           "() needs a graph, which an AOTInductor package has not. Load the .pt2 from "
           "torch.export.save.");
    return *traced;
  }

  void add_layers(detail::DescribedLayer& root) {
    const detail::Layers& described = traced->program.layers();
    layers.emplace_back(std::shared_ptr<void>(), &root);
    for (size_t i = 1; i < described.size(); ++i) {
      layers.push_back(layers[described[i].parent]->register_module(
          described[i].key(), std::make_shared<detail::DescribedLayer>(described[i].class_name)));
    }
    for (size_t i = 0; i < described.size(); ++i) {
      layers[i]->is_batch_norm = described[i].is_batch_norm;
      layers[i]->has_sparse_gradient = described[i].has_sparse_gradient;
      if (layers[i]->is_training() != described[i].is_training)
        detail::set_own_training_flag(layers[i], described[i].is_training);
    }
  }

  void add_weights() {
    const detail::NoInterception hidden;
    const c10::InferenceMode trainable(false);
    const auto& weights = traced->program.weights();
    // No other file has the buffers that are outside the state dict.
    const auto is_read = [&](const auto& weight) {
      return loads_weights || !weight.payload.is_state;
    };
    std::array<std::vector<const Pt2Archive::Payload*>, 2> payloads;
    for (const auto& weight : weights) payloads[is_read(weight) ? 1 : 0].push_back(&weight.payload);
    const std::array tensors{read_payloads(payloads[0], false, archive),
                             read_payloads(payloads[1], true, archive)};
    std::array next{tensors[0].begin(), tensors[1].begin()};
    std::vector<size_t> parameter_counts(layers.size());
    for (const auto& weight : weights) {
      const at::Tensor& tensor = *next[is_read(weight) ? 1 : 0]++;
      detail::DescribedLayer& layer = *layers[weight.layer];
      if (weight.is_parameter) {
        layer.register_parameter(
            weight.key, tensor,
            weight.payload.requires_grad && (tensor.is_floating_point() || tensor.is_complex()));
        places.push_back({&layer, parameter_counts[weight.layer]++});
      } else {
        places.push_back({&layer, 0, layer.register_buffer(weight.key, tensor)});
        if (!weight.payload.is_state) layer.non_persistent.insert(weight.key);
      }
    }
  }

  const std::string& name_of(size_t weight) const {
    return traced->program.weights()[weight].payload.stored.name;
  }

  // What the program computes with.
  std::vector<c10::IValue> current_weights() const {
    std::unordered_map<const void*, at::Tensor> computed;
    for (const auto& [index, function] : functions) {
      const at::Tensor& weight = places[index].tensor();
      const at::Tensor& value = computed[weight.unsafeGetTensorImpl()] = function(weight);
      if (!value.defined() || value.sizes() != weight.sizes())
        fail("The function that parametrizes ", quote(name_of(index)),
             " must return a tensor of shape ", weight.sizes(), '.');
    }
    std::vector<c10::IValue> all;
    all.reserve(places.size());
    for (const Place& place : places) {
      const auto found = computed.find(place.tensor().unsafeGetTensorImpl());
      all.emplace_back(found != computed.end() ? found->second : place.tensor());
    }
    return all;
  }

  c10::Device device_for(const std::vector<c10::IValue>& inputs) const {
    const auto first = std::ranges::find_if(inputs, [](const c10::IValue& input) {
      return input.isTensor() && input.toTensor().defined();
    });
    const c10::Device of_inputs = first != inputs.end() ? first->toTensor().device() : at::kCPU;
    for (size_t i = 0; i < places.size() && !of_inputs.is_meta(); ++i) {
      if (places[i].tensor().is_meta())
        fail(quote(name_of(i)),
             " has no values yet. Give the program its weights with load(), or add it to a pool "
             "with its file.");
    }
    return places.empty() ? of_inputs : places[0].tensor().device();
  }

  // Under autocast, or after the module was cast to it.
  bool accepts(at::ScalarType dtype, c10::DeviceType device) const {
    if (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device))
      return true;
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i].tensor().scalar_type() == dtype &&
          traced->program.weights()[i].payload.stored.dtype != dtype)
        return true;
    }
    return false;
  }

  Pt2Archive archive;
  bool loads_weights;
  std::unique_ptr<Traced> traced;
  std::unique_ptr<detail::NativePackage> native;
  // The first is the root, which it does not own.
  std::vector<std::shared_ptr<detail::DescribedLayer>> layers;
  std::vector<Place> places;
  // By the index of their weights.
  std::map<size_t, Function> functions;
};

ExportedImpl::ExportedImpl(const std::filesystem::path& path, const ExportedOptions& options)
    : ExportedImpl(std::make_unique<State>(path, options)) {}

ExportedImpl::ExportedImpl(std::unique_ptr<State> state)
    : DescribedLayer(state->traced ? state->traced->program.layers()[0].class_name : "Exported"),
      state_(std::move(state)) {
  if (state_->native) {
    eval();
  } else {
    state_->add_layers(*this);
    state_->add_weights();
  }
  // A pool may have thousands of these.
  if (!state_->loads_weights) state_->archive.zip().file()->rest();
}

ExportedImpl::~ExportedImpl() = default;

c10::IValue ExportedImpl::call(const detail::ExportedArguments& arguments) const {
  if (state_->native) return state_->native->run(arguments);
  const auto& [form, program, signature] = *state_->traced;
  std::vector<c10::IValue> inputs = form.flatten(arguments, signature.inputs());
  const c10::Device device = state_->device_for(inputs);
  signature.check(inputs,
                  [&](at::ScalarType dtype) { return state_->accepts(dtype, device.type()); });
  if (arguments.flat && arguments.flat->only_checks) return {};
  std::vector<c10::IValue> all = state_->current_weights();
  std::ranges::move(inputs, std::back_inserter(all));
  std::vector<bool> is_training;
  is_training.reserve(state_->layers.size());
  for (const auto& layer : state_->layers) is_training.push_back(layer->is_training());
  std::vector<c10::IValue> outputs = program.run(std::move(all), device, std::move(is_training));
  return arguments.flat ? c10::ivalue::Tuple::create(std::move(outputs)) : form.build(outputs);
}

const std::vector<ExportedValue>& ExportedImpl::inputs() const {
  return state_->native ? state_->native->inputs() : state_->traced->signature.inputs();
}

const std::vector<ExportedValue>& ExportedImpl::outputs() const {
  return state_->native ? state_->native->outputs() : state_->traced->signature.outputs();
}

std::string ExportedImpl::signature() const {
  std::string text;
  for (const auto& [title, values] :
       {std::pair("input  ", &inputs()), std::pair("output ", &outputs())}) {
    for (const ExportedValue& value : *values)
      text += detail::concat(title, detail::escape(value.name), ": ", value.describe(), '\n');
  }
  return text;
}

std::vector<at::Tensor> ExportedImpl::parameters(bool recurse) const {
  std::vector<at::Tensor> all = Module::parameters(recurse);
  std::unordered_set<const void*> seen;
  std::erase_if(
      all, [&](const at::Tensor& one) { return !seen.insert(one.unsafeGetTensorImpl()).second; });
  return all;
}

torch::nn::Module& ExportedImpl::submodule(const std::string& name) {
  const auto index = state_->require_graph("submodule").program.layers().find(name);
  if (!index)
    fail("The exported program has no submodule ", quote(name),
         ". summary() lists those that it has.");
  return *state_->layers[*index];
}

void ExportedImpl::recompute(const std::string& name) {
  detail::Program& program = state_->require_graph("recompute").program;
  std::vector<bool> chosen;
  chosen.reserve(program.layers().size());
  for (size_t i = 0; i < program.layers().size(); ++i)
    chosen.push_back(i == 0 ? name.empty() : detail::is_listed({name}, program.layers()[i].name));
  if (!program.recompute(chosen))
    fail("The exported program runs no submodule ", quote(name),
         ". summary() lists those that it has.");
}

void ExportedImpl::parametrize(const std::string& name, State::Function function) {
  const auto& weights = state_->require_graph("parametrize").program.weights();
  const size_t index =
      std::ranges::find(weights, name,
                        [](const auto& weight) { return weight.payload.stored.name; }) -
      weights.begin();
  if (index == weights.size())
    fail("The exported program has no weight ", quote(name),
         ". named_parameters() lists those that it has.");
  const auto& places = state_->places;
  std::erase_if(state_->functions, [&](const auto& entry) {
    return places[entry.first].tensor().is_same(places[index].tensor());
  });
  if (function) state_->functions[index] = std::move(function);
}

void ExportedImpl::save_program(const std::filesystem::path& path) const {
  state_->require_graph("save_program");
  const at::NoGradGuard no_grad;
  NamedTensors values;
  for (const c10::IValue& weight : state_->current_weights())
    values.insert(state_->name_of(values.size()), weight.toTensor());
  detail::write_with_shares(values, [&](const detail::ValuesOf& values_of) {
    state_->archive.zip().file()->wake();
    write_payloads(state_->archive, values, values_of, path);
  });
}

std::vector<at::Tensor> detail::constants_of(const ExportedImpl& program, at::Device device) {
  std::vector<at::Tensor> tensors;
  if (!program.state_->traced) return tensors;
  for (const c10::IValue& value : program.state_->traced->program.constants_for(device)) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  }
  return tensors;
}

Exported load_exported(const std::filesystem::path& path, const ExportedOptions& options) {
  return {std::make_shared<ExportedImpl>(path, options)};
}

}  // namespace torchrig
