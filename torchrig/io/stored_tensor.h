#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "torchrig/io/file.h"

namespace torchrig::detail {

/// A header may list millions of tensors, so the usual shapes take no allocation.
using Dimensions = c10::SmallVector<int64_t, 2>;

/// After an int8 weight's name, that of its scales.
constexpr const char* kScalesSuffix = "_scales";

/// A sparse tensor in a file.
struct SparseValues {
  at::Layout layout;
  int64_t bytes;  ///< Of its indices and values.
  std::function<at::Tensor()> read;
};

/// A range of a file that holds the memory of one or more tensors.
struct Blob {
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;
  uint64_t size = 0;
  /// Set where the bytes must be computed, such as compressed ones; returns all of them.
  std::function<at::Tensor()> inflate = nullptr;
  /// Set if they are the dense form of this.
  std::optional<SparseValues> sparse = {};
  /// Set where they lie in several files; does what read() does.
  std::function<void(uint64_t, std::span<std::byte>)> read_apart = nullptr;

  /// Whether the bytes are at `offset` in `file`, as they are.
  bool is_in_file() const { return !inflate && !read_apart; }
  void read(uint64_t from, std::span<std::byte> out) const;
};

/// A tensor in a file, not yet read.
struct StoredTensor {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  bool conjugate = false;
  bool negate = false;
  /// Whether it is beside the weights rather than one of them, so that a module need not have it.
  bool incidental = false;
  bool has_checksum = false;
  Dimensions sizes = {};
  Dimensions strides = {};
  std::shared_ptr<const Blob> blob = nullptr;
  uint64_t start = 0;     ///< Bytes from the start of the blob.
  uint64_t checksum = 0;  ///< Of its extent.

  at::Layout layout() const { return blob->sparse ? blob->sparse->layout : at::kStrided; }
  bool has_elements_of(const StoredTensor& other) const;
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
  /// a few MiB of memory at most, unless they are computed.
  void read_into(const at::Tensor& target) const;
  /// In its own layout.
  at::Tensor read() const;

  /// Calls `visit(values, part)` for pieces of a few MiB, where `part` is the piece of `target`.
  void for_each_piece(
      const at::Tensor& target,
      const std::function<void(const StoredTensor&, const at::Tensor&)>& visit) const;
};

/// A tensor whose values `make` computes, each time that they are read.
StoredTensor computed_tensor(const std::string& name, at::ScalarType dtype, at::IntArrayRef sizes,
                             std::shared_ptr<const InputFile> file,
                             std::function<at::Tensor()> make);

/// A tensor of the parts that sparse_parts() gives. Its indices are checked when it is read.
StoredTensor sparse_tensor(const std::string& name, std::vector<StoredTensor> parts,
                           at::IntArrayRef sizes, at::Layout layout, bool is_coalesced);

/// Strides of a contiguous tensor, or none if its size would overflow.
Dimensions checked_strides(at::IntArrayRef sizes);

/// For each tensor, the index of the first with the same elements.
std::vector<size_t> first_of_same(const std::vector<StoredTensor>& tensors);

/// Whether two stored tensors have the same shape and values. NaN equals NaN.
bool same_values(const StoredTensor& a, const StoredTensor& b);

/// Reads each stored tensor into its target, on several threads unless in debug mode.
void read_all_into(const std::vector<std::pair<const StoredTensor*, at::Tensor>>& jobs);

/// Gives a writer the values of a tensor when its turn has come. Until then it needs no memory.
using ValuesOf = std::function<at::Tensor(const at::Tensor&)>;

/// Throws unless the tensor is dense or sparse, and has values. `what` starts the message.
void require_saveable(const at::Tensor& tensor, const std::string& what);

}  // namespace torchrig::detail
