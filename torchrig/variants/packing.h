#pragma once

#include <functional>
#include <span>
#include <vector>

#include "torchrig/variants/matching.h"

// A variant as one block of memory, which has each part in the form that a call needs. A pool then
// places, evicts and shares with its workers one region for a variant, however many layers it has.
namespace torchrig::detail {

/// Where the parts of one WeightChange are in the block. It means the same in each process.
struct PackedChange {
  WeightPlace weight;
  int64_t scope = 0;
  int64_t is_transposed = 0;
  /// A value's first size, or an update's rank.
  int64_t rows = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  /// In bytes, for value, down, up, factors and bias. Negative for one that it lacks.
  std::array<int64_t, 5> offsets = {-1, -1, -1, -1, -1};
};

struct PackedVariant {
  std::vector<PackedChange> layout;
  int64_t bytes = 0;
  /// Reads the source, and gives the block on the CPU.
  std::function<at::Tensor()> read = {};
};

/// Whether pack_variant() reads the base's values: for DoRA, and to leave out a large tensor that
/// equals the base's, as do the tables that peft saves beside their adapters.
bool needs_base_values(const VariantSource& source, const VariantMatch& match);
PackedVariant pack_variant(VariantSource source, const VariantMatch& match,
                           const VariantBase& base);

/// Gives one group the changes in a block, which must outlive them.
void add_packed(Changes& changes, size_t group, const ModuleTree& base,
                std::span<const PackedChange> layout, void* block, at::Device device);

/// A low-rank update from peft's tensors, any but the first two of which may be undefined.
WeightChange low_rank_change(const at::Tensor& lora_a, const at::Tensor& lora_b,
                             const at::Tensor& bias, const VariantMatch::Change& matched);

}  // namespace torchrig::detail
