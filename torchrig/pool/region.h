#pragma once

#include <atomic>
#include <optional>
#include <span>

#include "torchrig/core/streams.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {

struct Allocation;

/// One storage of a pooled model: the unit that is placed, copied and waited for.
struct Region {
  /// A tensor in the storage, and where its values come from.
  struct Part {
    std::string name;
    at::Tensor layout;  ///< On the meta device.
    at::Tensor tensor;  ///< The module's.
    bool is_parameter;
    StoredTensor stored = {};
  };

  c10::Storage storage;
  int64_t bytes = 0;
  std::vector<Part> parts = {};
  at::Tensor host = {};  ///< Its bytes, if they are kept in host memory.
  bool verified = true;
  size_t index = 0;  ///< The same in each process that takes the weights out of this model.
  size_t group = 0;
  size_t position = 0;  ///< In the order of use.

  // Guarded by the pool's mutex.
  int64_t offset = -1;          ///< In the arena; negative if it has no place.
  std::byte* mapped = nullptr;  ///< Where it is in a mapping of its file, if it is used from there.
  int pending = 0;              ///< Transfers that have not ended.
  int busy = 0;                 ///< Operators that are using it.
  bool bound = false;           ///< Whether its storage points at its memory.
  uint64_t last_use = 0;
  Event arrival = nullptr;
  // See Note [Writes to pooled tensors].
  std::optional<uint64_t> mark = {};  ///< Its fingerprint when it arrived.
  bool is_dirty = false;              ///< Whether an operator was seen to write to it since.

  // See Note [Equal weights].
  std::shared_ptr<Allocation> allocation = {};
  std::vector<std::weak_ptr<Allocation>> unequal = {};
  bool is_private = false;  ///< Whether it is never to be shared, since it may be written to.
  at::Tensor copy = {};     ///< Where it is since a write, if its allocation had other holders.

  /// Whether the model has resized it, and so given it memory that is not the pool's.
  bool has_left() const { return std::cmp_not_equal(storage.nbytes(), bytes); }
  const std::string& name() const { return parts[0].name; }
  int64_t room() const;
  bool is_placed() const { return offset >= 0; }
  /// Whether its bytes are in a file just as they are in memory.
  bool is_verbatim() const;
  uint64_t file_offset() const { return parts[0].stored.blob->offset + parts[0].stored.start; }
  /// Fills CPU memory with its bytes, from its file.
  void read(std::span<std::byte> out) const;
};

/// The Ownership record that leads from a storage to its region.
struct RegionRecord {
  Region* region;
  /// Set when any region of its model gets a `copy`.
  std::atomic<bool>* has_copies;
};

/// The tensor that `layout` describes, in the CPU memory of `bytes`.
at::Tensor place_in(const at::Tensor& bytes, const at::Tensor& layout);

/// Gives tied tensors one new storage on a device, which has no memory yet.
c10::Storage rehome(at::TensorList handles, at::Device device, const std::string& absent_message);

}  // namespace torchrig::detail
