#pragma once

#include <array>
#include <optional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/comm/transports/shards.h"

namespace torchrig::detail {

/// The 2-norm of a dense float32 CPU tensor, taken chunk by chunk while each is in cache. The bits
/// are the same however the chunks are cut and interleaved, provided that they start at multiples
/// of 16, and come in order within each of the tensor's shards.
class SquareSum {
 public:
  static bool supports(const at::Tensor& tensor);

  SquareSum(const at::Tensor& tensor, int shards);
  void add(const at::Tensor& tensor, Range range);
  at::Tensor norm() const;

 private:
  int64_t shard_size_;
  std::vector<std::array<double, 16>> lanes_;
};

/// The norms that a reduction took, each for as long as nobody could have written to its gradient.
class ReducedNorms {
 public:
  /// Whether this version of LibTorch reports writes.
  static bool is_possible();

  void start_reduction();
  /// Whether a gradient's memory is new since the last step. Into older memory, the program may
  /// have kept a pointer, whose writes nothing reports.
  bool can_remember(const at::Tensor& gradient) const;
  void remember(const at::Tensor& gradient, at::Tensor norm);
  /// Undefined if it is not known.
  at::Tensor find(const at::Tensor& gradient);

 private:
  struct Seen {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t offset;
    int64_t numel;
    int64_t version;
    at::Tensor norm = {};
  };

  Seen& see(const at::Tensor& gradient);

  std::unordered_map<const c10::StorageImpl*, Seen> seen_;
};

}  // namespace torchrig::detail
