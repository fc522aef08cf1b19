#pragma once

#include "torchrig/core/frozen.h"
#include "torchrig/exported/model.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// The submodules of an exported module, with the values of its weights and its state. Any threads
/// may use its const members at once.
class ExportedTree : Immovable {
 public:
  using Function = std::function<at::Tensor(const at::Tensor&)>;

  /// Registers them all under `root`. `archive` is for messages.
  ExportedTree(DescribedLayer& root, const ExportedModel& model, const ExportedOptions& options,
               const Pt2Archive& archive);

  DescribedLayer& layer(size_t index) const { return *layers_[index]; }
  std::vector<bool> modes() const;
  const std::string& name_of(size_t weight) const { return weights_[weight].payload.stored.name; }
  /// As it is held, on that device if it is a constant.
  at::Tensor tensor(size_t weight, c10::Device device) const;
  /// What programs compute with.
  std::vector<c10::IValue> values(const std::vector<size_t>& chosen, c10::Device device) const;

  /// That of the weights, or else of these inputs. Throws if a weight has no values.
  c10::Device device_for(const std::vector<c10::IValue>& inputs) const;
  /// The dtype that move_to() has given the weights, if it has.
  std::optional<at::ScalarType> cast_dtype() const;

  void parametrize(const std::string& name, Function function);
  void merge_parametrizations();
  bool is_parametrized() const { return !functions_.empty(); }
  /// What a file is to hold: the values that programs compute with, quantized where those were.
  /// `merged` has those of some weights, by their TensorImpl.
  NamedTensors values_to_store(const std::unordered_map<const void*, at::Tensor>& merged) const;

  /// Keeps all layers in eval mode, and takes the gradients away. The weights but for `state`
  /// refuse writes from now on.
  void freeze(const std::vector<size_t>& state);
  bool is_frozen() const { return frozen_.has_value(); }

 private:
  /// Where a weight is registered. tie() may give a parameter another tensor.
  struct Place {
    size_t parameter = 0;
    at::Tensor other = {};
    /// For an int8 weight, the place of its scales.
    std::optional<size_t> scales = {};
  };

  void add_weights(bool loads_weights, const Pt2Archive& archive);
  const at::Tensor& registered(size_t weight) const;
  at::Tensor computed(size_t weight, const Function& function) const;
  /// The number of weights if there is none.
  size_t index_of(const std::string& name) const;
  at::Tensor dequantized(size_t weight) const;
  /// The places and values that give a weight this value.
  std::vector<std::pair<size_t, at::Tensor>> as_stored(size_t weight,
                                                       const at::Tensor& value) const;

  const std::vector<ExportedModel::Weight>& weights_;
  /// Into `weights_`, by name.
  std::unordered_map<std::string, size_t> indices_;
  bool trains_merged_;
  /// The first is the root, which it does not own.
  std::vector<std::shared_ptr<DescribedLayer>> layers_;
  std::vector<Place> places_;
  /// By the places of their weights.
  std::map<size_t, Function> functions_;
  std::optional<FrozenWeights> frozen_;
  /// For moving the constants, which no module has.
  mutable std::mutex mutex_;
};

}  // namespace torchrig::detail
