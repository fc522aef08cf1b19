#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/io/file.h"

namespace torchrig::detail {

/// A range of a file that holds the memory of one or more tensors.
struct Blob {
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;
  uint64_t size = 0;
  /// Set where the range is compressed; returns all of its bytes.
  std::function<at::Tensor()> inflate = nullptr;

  void read(uint64_t from, std::span<std::byte> out) const;
};

/// A tensor in a file, not yet read.
struct StoredTensor {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> sizes = {};
  std::vector<int64_t> strides = {};
  std::shared_ptr<const Blob> blob = nullptr;
  uint64_t start = 0;  ///< Bytes from the start of the blob.
  bool conjugate = false;
  bool negate = false;
  std::string checksum = {};  ///< Of its extent; empty if the format has none.

  int64_t numel() const;
  int64_t nbytes() const;
  /// The bytes from its first element to its last.
  uint64_t extent() const;
  bool is_contiguous() const;
  /// Whether a dense CPU tensor has these very bytes, in this order.
  bool matches_memory_of(const at::Tensor& tensor) const;

  /// Throws unless the shape is sane and lies within the blob. All else relies on this.
  void validate() const;

  /// Throws if it has a checksum that the bytes in the file, or the given ones, do not match.
  void verify() const;
  void verify(std::span<const std::byte> bytes) const;

  /// The tensor, given a tensor of bytes that starts at its first element.
  at::Tensor view_in(const at::Tensor& bytes) const;

  /// Copies the values into `target`, of the same shape and any dtype, layout and device, through
  /// a few MiB of memory at most.
  void read_into(const at::Tensor& target) const;
  at::Tensor read() const;

  /// Calls `visit(values, part)` for pieces of a few MiB, where `part` is the piece of `target`.
  void for_each_piece(
      const at::Tensor& target,
      const std::function<void(const StoredTensor&, const at::Tensor&)>& visit) const;
};

/// Strides of a contiguous tensor, or none if its size would overflow.
std::vector<int64_t> contiguous_strides(const std::vector<int64_t>& sizes);

/// For each tensor, the index of the first with the same elements.
std::vector<size_t> first_of_same(const std::vector<StoredTensor>& tensors);

/// Whether two stored tensors have the same shape and values. NaN equals NaN.
bool same_values(const StoredTensor& a, const StoredTensor& b);

/// Reads each stored tensor into its target, on several threads unless in debug mode.
void read_all_into(const std::vector<std::pair<const StoredTensor*, at::Tensor>>& jobs);

/// Throws unless the tensor is dense and has values. `what` starts the message.
void require_saveable(const at::Tensor& tensor, const std::string& what);

/// What a file holds.
struct Contents {
  std::string format;
  std::vector<StoredTensor> tensors = {};
  std::map<std::string, std::string> metadata = {};
  std::vector<std::string> notes = {};
  /// The top-level entries of a nested checkpoint that hold tensors.
  std::vector<std::string> sections = {};
};

}  // namespace torchrig::detail
