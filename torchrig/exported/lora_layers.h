#pragma once

#include <filesystem>
#include <memory>
#include <unordered_map>
#include <vector>

#include "torchrig/exported/lora.h"
#include "torchrig/variants/matching.h"

namespace torchrig::detail {

/// The LoRA adapter that an exported module has as parameters of its own, under peft's names.
class LoraLayers : Immovable {
 public:
  /// `base` is the module with no adapter.
  explicit LoraLayers(VariantBase base) : base_(std::move(base)) {}

  /// Both change nothing if they throw.
  void add(const LoraOptions& options);
  void load(const std::filesystem::path& folder, const VariantOptions& options);
  /// `description` is written as the model.json, unless the folder has one.
  void save(const std::filesystem::path& folder, const Json& description) const;

  /// For one call, with gradients if those are on.
  std::shared_ptr<const Changes> changes() const;
  /// Each adapted weight with its update added, by its TensorImpl.
  std::unordered_map<const void*, at::Tensor> merged() const;

 private:
  struct Layer {
    VariantMatch::Change matched;
    /// lora_A, lora_B, the magnitudes and the bias. The last two may be undefined.
    std::array<at::Tensor, 4> parts;
  };

  WeightChange change_of(const Layer& layer) const;
  void require_room_for(const VariantSource& source, const VariantMatch& match) const;
  void install(const VariantSource& source, const VariantMatch& match);

  VariantBase base_;
  std::vector<Layer> layers_;
  std::vector<size_t> replaced_;
  /// The digests of the norms' running statistics when the adapter came, by slot.
  std::unordered_map<size_t, uint64_t> statistics_;
  std::string config_;
  std::string prefix_;
};

}  // namespace torchrig::detail
