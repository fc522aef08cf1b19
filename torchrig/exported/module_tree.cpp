#include "torchrig/exported/module_tree.h"

#include <numeric>
#include <unordered_set>

#include "torchrig/core/intercept.h"
#include "torchrig/core/share.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/unset.h"
#include "torchrig/exported/custom_backward.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/inference/quantization.h"
#include "torchrig/module/evaluation.h"

namespace torchrig::detail {
namespace {

// Notes the tensors that operators are given.
struct ArgumentCollector : Interceptor {
  void intercept(OperatorCall& call) override {
    for (const c10::IValue& argument : call.arguments()) {
      argument.visit([&](const c10::IValue& value) {
        if (value.isTensor()) tensors.insert(value.unsafeToTensorImpl());
        return false;
      });
    }
    call.proceed();
  }
  bool only_watches() const override { return true; }

  std::unordered_set<const void*> tensors;
};

}  // namespace

ExportedTree::ExportedTree(DescribedLayer& root, const ExportedModel& model,
                           const ExportedOptions& options, const Pt2Archive& archive)
    : weights_(model.weights), trains_merged_(options.equal_weights_are_one) {
  const Layers& described = *model.layers;
  layers_.emplace_back(std::shared_ptr<void>(), &root);
  for (size_t i = 1; i < described.size(); ++i) {
    layers_.push_back(layers_[described[i].parent]->register_module(
        described[i].key(), std::make_shared<DescribedLayer>(described[i].class_name)));
  }
  for (size_t i = 0; i < described.size(); ++i) {
    layers_[i]->is_batch_norm = described[i].is_batch_norm;
    layers_[i]->has_sparse_gradient = described[i].has_sparse_gradient;
    if (layers_[i]->is_training() != described[i].is_training)
      set_own_training_flag(layers_[i], described[i].is_training);
  }
  add_weights(options.load_weights, archive);
}

void ExportedTree::add_weights(bool loads_weights, const Pt2Archive& archive) {
  const NoInterception hidden;
  const c10::InferenceMode trainable(false);
  // No other file has the buffers that are outside the state dict.
  const auto is_read = [&](const auto& weight) {
    return loads_weights || !weight.payload.is_state;
  };
  std::array<std::vector<const Pt2Archive::Payload*>, 2> payloads;
  for (const auto& weight : weights_) payloads[is_read(weight) ? 1 : 0].push_back(&weight.payload);
  const std::array tensors{read_payloads(payloads[0], false, archive),
                           read_payloads(payloads[1], true, archive)};
  std::array next{tensors[0].begin(), tensors[1].begin()};
  for (size_t i = 0; i < weights_.size(); ++i) indices_.emplace(weights_[i].payload.stored.name, i);
  std::vector<size_t> parameter_counts(layers_.size());
  for (const auto& weight : weights_) {
    const at::Tensor& tensor = *next[is_read(weight) ? 1 : 0]++;
    DescribedLayer& layer = *layers_[weight.layer];
    const std::string key = key_of(weight.payload);
    if (weight.role == Draft::Role::Parameter) {
      layer.register_parameter(
          key, tensor,
          weight.payload.requires_grad && (tensor.is_floating_point() || tensor.is_complex()));
      places_.push_back({parameter_counts[weight.layer]++});
    } else if (weight.role == Draft::Role::Buffer) {
      places_.push_back({0, layer.register_buffer(key, tensor)});
      if (!weight.payload.is_state) layer.non_persistent.insert(key);
    } else {
      places_.push_back({0, tensor});
    }
    if (weight.payload.quantized_along && tensor.scalar_type() == at::kChar)
      places_.back().scales = index_of(weight.payload.stored.name + kScalesSuffix);
  }
}

size_t ExportedTree::index_of(const std::string& name) const {
  const auto found = indices_.find(name);
  return found != indices_.end() ? found->second : weights_.size();
}

std::vector<bool> ExportedTree::modes() const {
  std::vector<bool> is_training;
  is_training.reserve(layers_.size());
  for (const auto& layer : layers_) is_training.push_back(layer->is_training());
  return is_training;
}

const at::Tensor& ExportedTree::registered(size_t weight) const {
  const Place& place = places_[weight];
  const at::Tensor& held = place.other.defined()
                               ? place.other
                               : layers_[weights_[weight].layer]->parameter_at(place.parameter);
  if (place.scales && held.scalar_type() != at::kChar) {
    fail(quote(name_of(weight)),
         " is int8, but was cast, as Module::to() does to all dtypes. Load the program again, and "
         "use move_to().");
  }
  return held;
}

at::Tensor ExportedTree::tensor(size_t weight, c10::Device device) const {
  const at::Tensor& held = registered(weight);
  if (weights_[weight].role != Draft::Role::Constant || device.is_meta()) return held;
  const std::scoped_lock lock(mutex_);
  if (held.device() != device) {
    const NoInterception hidden;
    const c10::InferenceMode for_training_too(false);
    replace_data(held, held.detach().to(device));
  }
  return held;
}

at::Tensor ExportedTree::dequantized(size_t weight) const {
  const at::Tensor& held = registered(weight);
  const std::optional<int64_t> depth = weights_[weight].payload.quantized_along;
  const std::optional<size_t> scales = places_[weight].scales;
  if (!depth) return held;
  if (!scales) return held.to(at::kFloat);
  return dequantize_blocks(held.transpose(*depth, 1), registered(*scales)).transpose(*depth, 1);
}

std::vector<std::pair<size_t, at::Tensor>> ExportedTree::as_stored(size_t weight,
                                                                   const at::Tensor& value) const {
  const std::optional<size_t> scales = places_[weight].scales;
  if (!scales || !value.is_floating_point()) return {{weight, value}};
  const int64_t depth = weights_[weight].payload.quantized_along.value_or(1);
  const QuantizedBlocks blocks = quantize_blocks(value.transpose(depth, 1), name_of(weight));
  return {{weight, blocks.values.transpose(depth, 1)}, {*scales, blocks.scales}};
}

NamedTensors ExportedTree::values_to_store(
    const std::unordered_map<const void*, at::Tensor>& merged) const {
  std::vector<size_t> places(weights_.size());
  std::iota(places.begin(), places.end(), 0);
  std::vector<c10::IValue> present = values(places, at::kMeta);
  for (c10::IValue& value : present) {
    if (const auto found = merged.find(value.unsafeToTensorImpl()); found != merged.end())
      value = found->second;
  }
  NamedTensors all;
  for (const size_t i : places) all.insert(name_of(i), present[i].toTensor());
  for (const size_t i : places) {
    if (!places_[i].scales) continue;
    for (const auto& [place, value] : as_stored(i, present[i].toTensor()))
      all[name_of(place)] = value;
  }
  return all;
}

void ExportedTree::freeze(const std::vector<size_t>& state) {
  std::unordered_set<const void*> written;
  for (const size_t weight : state)
    written.insert(registered(weight).storage().unsafeGetStorageImpl());
  std::vector<std::pair<std::string, at::Tensor>> named;
  for (const auto& item : layers_[0]->named_parameters()) named.emplace_back(item.key(), *item);
  for (const auto& item : layers_[0]->named_buffers()) named.emplace_back(item.key(), *item);
  for (const auto& [name, tensor] : named) {
    require_unsharded(tensor, name, "save_program() it, and freeze what that loads.");
    require_values(tensor);
  }
  for (const auto& layer : layers_) layer->stays_in_eval = true;
  layers_[0]->eval();
  for (const auto& [name, tensor] : named) {
    if (!tensor.requires_grad()) continue;
    tensor.requires_grad_(false);
    tensor.mutable_grad().reset();
  }
  std::erase_if(named, [&](const auto& entry) {
    return entry.second.has_storage() &&
           written.contains(entry.second.storage().unsafeGetStorageImpl());
  });
  frozen_.emplace(named);
}

at::Tensor ExportedTree::computed(size_t weight, const Function& function) const {
  at::Tensor value = function(dequantized(weight));
  if (!value.defined() || value.sizes() != registered(weight).sizes())
    fail("The function that parametrizes ", quote(name_of(weight)),
         " must return a tensor of shape ", registered(weight).sizes(), '.');
  return value;
}

std::vector<c10::IValue> ExportedTree::values(const std::vector<size_t>& chosen,
                                              c10::Device device) const {
  std::unordered_map<const void*, at::Tensor> replaced;
  for (const auto& [weight, function] : functions_)
    replaced[registered(weight).unsafeGetTensorImpl()] = computed(weight, function);
  std::vector<c10::IValue> all;
  all.reserve(chosen.size());
  for (const size_t weight : chosen) {
    const at::Tensor held = tensor(weight, device);
    const auto found = replaced.find(held.unsafeGetTensorImpl());
    at::Tensor value = found != replaced.end() ? found->second : held;
    if (weights_[weight].is_merged && !trains_merged_ && at::GradMode::is_enabled() &&
        value.requires_grad()) {
      value = with_refused_backward(
          {value}, {value},
          concat("Several programs of the file have an equal ", quote(name_of(weight)),
                 ", which is held once. The file does not say whether it was one tensor, or a copy "
                 "as in a target network. To train it as one, set "
                 "ExportedOptions::equal_weights_are_one. Else load each program alone, or export "
                 "with torchrig.export()."))[0];
    }
    all.emplace_back(std::move(value));
  }
  return all;
}

c10::Device ExportedTree::device_for(const std::vector<c10::IValue>& inputs) const {
  const auto first = std::ranges::find_if(inputs, [](const c10::IValue& input) {
    return input.isTensor() && input.toTensor().defined();
  });
  const c10::Device of_inputs = first != inputs.end() ? first->toTensor().device() : at::kCPU;
  std::optional<c10::Device> of_weights;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (weights_[i].role == Draft::Role::Constant) continue;
    if (!of_weights) of_weights = registered(i).device();
    if (registered(i).is_meta() && !of_inputs.is_meta())
      fail(quote(name_of(i)),
           " has no values yet. Give the program its weights with load(), or add it to a pool with "
           "its file.");
  }
  return of_weights.value_or(of_inputs);
}

std::optional<at::ScalarType> ExportedTree::cast_dtype() const {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (registered(i).scalar_type() != weights_[i].payload.stored.dtype)
      return registered(i).scalar_type();
  }
  return std::nullopt;
}

void ExportedTree::parametrize(const std::string& name, Function function) {
  const size_t index = index_of(name);
  if (index == weights_.size())
    fail("The exported program has no weight ", quote(name),
         ". named_parameters() lists those that it has.");
  require_unfrozen(registered(index));
  std::erase_if(functions_, [&](const auto& entry) {
    return registered(entry.first).is_same(registered(index));
  });
  if (function) functions_[index] = std::move(function);
}

void ExportedTree::merge_parametrizations() {
  const at::NoGradGuard no_grad;
  ArgumentCollector used;
  // All are computed before any is written, since a function may read other weights.
  std::vector<std::pair<size_t, at::Tensor>> merged;
  for (const auto& [weight, function] : functions_) {
    require_unsharded(registered(weight), name_of(weight),
                      "Write the merged weights with save_program().");
    const InterceptScope scope(used);
    for (const auto& [place, value] : as_stored(weight, computed(weight, function)))
      merged.emplace_back(place, value.is_alias_of(registered(place)) ? value.clone() : value);
  }
  for (const auto& [place, value] : merged) registered(place).copy_(value);
  functions_.clear();
  for (size_t i = 0; i < places_.size(); ++i)
    used.tensors.erase(registered(i).unsafeGetTensorImpl());
  for (const auto& layer : layers_) {
    layer->remove_parameters([&](const at::Tensor& tensor) {
      return used.tensors.contains(tensor.unsafeGetTensorImpl());
    });
  }
}

}  // namespace torchrig::detail
