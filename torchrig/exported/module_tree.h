#pragma once

#include "torchrig/exported/model.h"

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

 private:
  /// Where a weight is registered. tie() may give a parameter another tensor.
  struct Place {
    size_t parameter = 0;
    at::Tensor other = {};
  };

  void add_weights(bool loads_weights, const Pt2Archive& archive);
  const at::Tensor& registered(size_t weight) const;
  at::Tensor computed(size_t weight, const Function& function) const;

  const std::vector<ExportedModel::Weight>& weights_;
  bool trains_merged_;
  /// The first is the root, which it does not own.
  std::vector<std::shared_ptr<DescribedLayer>> layers_;
  std::vector<Place> places_;
  /// By the places of their weights.
  std::map<size_t, Function> functions_;
  /// For moving the constants, which no module has.
  mutable std::mutex mutex_;
};

}  // namespace torchrig::detail
