#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "torchrig/exported/lora.h"
#include "torchrig/pool/pool_entry.h"
#include "torchrig/variants/adaptation.h"
#include "torchrig/variants/packing.h"

namespace torchrig::detail {

/// What the variants of one pooled model know of it. Any thread may ask.
class PooledBase : Immovable {
 public:
  /// Of one generation of its weights.
  struct Digests {
    uint64_t generation;
    BaseDigests values;
  };

  /// Made at the first use.
  static PooledBase& of(PoolEntry& entry);
  explicit PooledBase(PoolEntry& entry);

  const VariantBase& facts() const { return facts_; }
  /// Null unless they are those of the weights that the next call will have.
  std::shared_ptr<const Digests> known_digests() const;
  /// Runs `use` in a call of the model, where its weights can be read through operators.
  void with_values(const std::function<void(const Digests&)>& use);

 private:
  PoolEntry& entry_;
  VariantBase facts_;
  /// Under the pool's mutex.
  std::shared_ptr<const Digests> digests_;
};

/// The digest of the base that some tensors first ran on. It stands in for the one that peft does
/// not record, for as long as their file has the same bytes.
struct NotedDigest {
  static std::string checksum_of(const VariantSource& source);

  uint64_t of_base = 0;
  std::string checksum = {};
};

/// One version of a variant, on one generation of its base's weights. It does not keep the base
/// alive, and never changes.
struct PooledVariant {
  /// Throws Error unless the source fits the base, and the base has the digest that the source
  /// records, or else `noted`. `cure` says how to follow the base.
  PooledVariant(PoolEntry& base, VariantSource source, const VariantOptions& options,
                const std::optional<NotedDigest>& noted, const std::string& name, const char* cure);

  /// Its tensors, as a model with one region.
  std::shared_ptr<PoolEntry> block;
  std::vector<PackedChange> layout;
  std::vector<VariantMatch::Method> methods;
  uint64_t base_generation = 0;
  NotedDigest digest;
};

/// Adjacent rows of a batch, which have one variant or, with null, the base.
struct VariantRows {
  const PooledVariant* variant;
  int64_t rows;
};

/// Where the tensors of those are during a call. It means the same in each process.
struct HeldRows {
  auto fields() { return std::tie(rows, layout, offset, own); }

  int64_t rows = 0;
  std::vector<PackedChange> layout = {};
  /// In the arena. If the base has left it no room, this is negative, and `own` has the block.
  int64_t offset = -1;
  at::Tensor own = {};
};

/// As call_in_pool(), with the variants held too.
void call_with_variants(PoolEntry& base, std::span<const VariantRows> groups,
                        const std::function<void(LocalWeights*, std::vector<HeldRows>&)>& body);

/// Until the scope ends, the module of that tree gives the variants' answers. With no groups it
/// does nothing.
class VariantScope : Immovable {
 public:
  [[nodiscard]] VariantScope(const ModuleTree& base, std::vector<HeldRows>& groups,
                             std::byte* arena, at::Device device);

 private:
  std::optional<Changes> changes_;
  std::optional<Adaptation> adaptation_;
};

}  // namespace torchrig::detail
