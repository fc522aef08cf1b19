#include "torchrig/io/stored_tensor.h"

#include <atomic>
#include <cstring>
#include <future>
#include <numeric>
#include <tuple>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/checksum.h"

namespace torchrig::detail {
namespace {

constexpr uint64_t kPieceBytes = 4 << 20;
// A tensor may repeat its elements through strides of zero, but not without bound.
constexpr int64_t kMaxRepeatedBytes = int64_t{1} << 30;

at::Tensor read_as_stored(const StoredTensor& stored) {
  const at::Tensor bytes = at::empty({static_cast<int64_t>(stored.extent())}, at::kByte);
  stored.blob->read(stored.start, bytes_of(bytes));
  return stored.view_in(bytes);
}

void require_checksum(const StoredTensor& stored, const std::string& found) {
  if (std::stoull(found, nullptr, 16) == stored.checksum) return;
  fail_on(stored.blob->file->path(), quote(stored.name),
          " fails its checksum. The file is damaged; write or copy it again.");
}

at::Tensor read_dense(const StoredTensor& stored) {
  at::Tensor tensor = at::empty(stored.sizes, stored.dtype);
  stored.read_into(tensor);
  return tensor;
}

auto elements_key(const StoredTensor& t) {
  return std::tie(t.blob, t.start, t.dtype, t.sizes, t.strides, t.conjugate, t.negate);
}

}  // namespace

bool StoredTensor::has_elements_of(const StoredTensor& other) const {
  return elements_key(*this) == elements_key(other);
}

void Blob::read(uint64_t from, std::span<std::byte> out) const {
  if (out.empty()) return;
  if (inflate) {
    const at::Tensor whole = inflate();
    std::memcpy(out.data(), bytes_of(whole).data() + from, out.size());
  } else if (read_apart) {
    read_apart(from, out);
  } else {
    file->read_once(offset + from, out);
  }
}

int64_t StoredTensor::numel() const {
  return c10::multiply_integers(sizes);
}

int64_t StoredTensor::nbytes() const {
  return numel() * static_cast<int64_t>(at::elementSize(dtype));
}

uint64_t StoredTensor::extent() const {
  return element_span(sizes, strides) * at::elementSize(dtype);
}

bool StoredTensor::is_contiguous() const {
  return !conjugate && !negate && at::geometry_is_contiguous(sizes, strides);
}

bool StoredTensor::matches_memory_of(const at::Tensor& tensor) const {
  if (!tensor.is_cpu() || tensor.scalar_type() != dtype || conjugate || negate) return false;
  if (tensor.layout() != at::kStrided) return false;
  if (tensor.is_conj() || tensor.is_neg()) return false;
  return (tensor.is_contiguous() && is_contiguous()) ||
         (tensor.is_non_overlapping_and_dense() && tensor.strides() == at::IntArrayRef(strides));
}

void StoredTensor::validate() const {
  const auto reject = [&](const auto&... parts) {
    fail_on(blob->file->path(), quote(name), ' ', parts..., ". The file is damaged.");
  };
  if (sizes.size() > kMaxDimensions) reject("has more than ", kMaxDimensions, " dimensions");
  const auto element = static_cast<int64_t>(at::elementSize(dtype));
  int64_t bytes = element;
  int64_t reach = 1;
  bool overflow = sizes.size() != strides.size();
  for (size_t d = 0; d < sizes.size() && !overflow; ++d) {
    int64_t step = 0;
    overflow = sizes[d] < 0 || strides[d] < 0 ||
               __builtin_mul_overflow(bytes, std::max<int64_t>(sizes[d], 1), &bytes) ||
               __builtin_mul_overflow(std::max<int64_t>(sizes[d], 1), strides[d], &step) ||
               __builtin_add_overflow(reach, step, &reach);
  }
  if (overflow || __builtin_mul_overflow(reach, element, &reach)) {
    reject("has the shape ", at::IntArrayRef(sizes), ", whose size is negative or overflows");
  }
  if (numel() > 0 && (start > blob->size || extent() > blob->size - start)) {
    reject("is out of range: it needs ", extent(), " bytes from byte ", start, " of ", blob->size);
  }
  if (nbytes() > kMaxRepeatedBytes && std::cmp_greater(nbytes(), extent())) {
    reject("repeats ", extent(), " bytes to make ", nbytes(), ", past the limit of 1 GiB");
  }
  if ((conjugate && !at::isComplexType(dtype)) ||
      (negate && !at::isComplexType(dtype) && dtype != at::kFloat && dtype != at::kDouble)) {
    reject("has a flag that its dtype cannot have");
  }
}

void StoredTensor::verify() const {
  if (!has_checksum) return;
  require_checksum(*this, detail::checksum(*blob->file, blob->offset + start, extent()));
}

void StoredTensor::verify(std::span<const std::byte> bytes) const {
  if (has_checksum) require_checksum(*this, detail::checksum(bytes));
}

at::Tensor StoredTensor::view_in(const at::Tensor& bytes) const {
  if (numel() == 0) return at::empty(sizes, dtype);
  at::Tensor tensor =
      at::empty({0}, dtype)
          .set_(bytes.storage(),
                bytes.storage_offset() / static_cast<int64_t>(at::elementSize(dtype)), sizes,
                strides);
  if (conjugate) tensor = tensor.conj_physical();
  return negate ? tensor.neg() : tensor;
}

void StoredTensor::for_each_piece(
    const at::Tensor& target,
    const std::function<void(const StoredTensor&, const at::Tensor&)>& visit) const {
  if (extent() <= kPieceBytes || blob->inflate) {
    visit(*this, target);
    return;
  }
  size_t outer = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[outer] == 1 || (sizes[d] > 1 && strides[d] > strides[outer])) outer = d;
  }
  const uint64_t row_bytes = strides[outer] * at::elementSize(dtype);
  const auto rows =
      std::clamp<int64_t>(static_cast<int64_t>(kPieceBytes / row_bytes), 1, sizes[outer] - 1);
  for (int64_t row = 0; row < sizes[outer]; row += rows) {
    StoredTensor piece = *this;
    piece.sizes[outer] = std::min(rows, sizes[outer] - row);
    piece.start += row * row_bytes;
    piece.for_each_piece(target.narrow(static_cast<int64_t>(outer), row, piece.sizes[outer]),
                         visit);
  }
}

void StoredTensor::read_into(const at::Tensor& target) const {
  if (matches_memory_of(target)) {
    blob->read(start, bytes_of(target));
    return;
  }
  const NoInterception hidden;
  if (has_sparse_layout(target))
    return assign_sparse(target, is_contiguous() ? read() : read_dense(*this));
  const c10::InferenceMode any_target;
  for_each_piece(target, [](const StoredTensor& piece, const at::Tensor& part) {
    part.copy_(read_as_stored(piece));
  });
}

at::Tensor StoredTensor::read() const {
  return blob->sparse ? blob->sparse->read() : read_dense(*this);
}

StoredTensor computed_tensor(const std::string& name, at::ScalarType dtype, at::IntArrayRef sizes,
                             std::shared_ptr<const InputFile> file,
                             std::function<at::Tensor()> make) {
  const auto blob =
      std::make_shared<Blob>(Blob{std::move(file), 0, INT64_MAX, [make = std::move(make)] {
                                    const NoInterception hidden;
                                    return make().contiguous();
                                  }});
  const StoredTensor tensor{.name = name,
                            .dtype = dtype,
                            .sizes = {sizes.begin(), sizes.end()},
                            .strides = checked_strides(sizes),
                            .blob = blob};
  tensor.validate();
  blob->size = tensor.nbytes();
  return tensor;
}

StoredTensor sparse_tensor(const std::string& name, std::vector<StoredTensor> parts,
                           at::IntArrayRef sizes, at::Layout layout, bool is_coalesced) {
  const auto file = parts.back().blob->file;
  const at::ScalarType dtype = parts.back().dtype;
  SparseValues values{layout, 0, nullptr};
  for (const StoredTensor& part : parts) values.bytes += part.nbytes();
  values.read = [=, parts = std::move(parts), shape = sizes.vec()] {
    std::vector<at::Tensor> read;
    std::ranges::transform(parts, std::back_inserter(read), read_dense);
    try {
      return from_sparse_parts(read, shape, layout, is_coalesced);
    } catch (const c10::Error& error) {
      fail_on(file->path(), "the sparse ", quote(name), " is damaged: ", escape(reason(error)),
              '.');
    }
  };
  StoredTensor tensor =
      computed_tensor(name, dtype, sizes, file, [read = values.read] { return read().to_dense(); });
  Blob blob = *tensor.blob;
  blob.sparse = std::move(values);
  tensor.blob = std::make_shared<Blob>(std::move(blob));
  return tensor;
}

Dimensions checked_strides(at::IntArrayRef sizes) {
  Dimensions strides;
  for (size_t d = 0; d < sizes.size(); ++d) strides.push_back(1);
  for (size_t d = sizes.size(); d > 1; --d) {
    if (__builtin_mul_overflow(strides[d - 1], std::max<int64_t>(sizes[d - 1], 1),
                               &strides[d - 2])) {
      return {};
    }
  }
  return strides;
}

std::vector<size_t> first_of_same(const std::vector<StoredTensor>& tensors) {
  std::vector<size_t> first(tensors.size());
  std::iota(first.begin(), first.end(), 0);
  std::vector<size_t> order;
  std::ranges::copy_if(first, std::back_inserter(order),
                       [&](size_t i) { return tensors[i].numel() > 0; });
  const auto key = [&](size_t i) { return elements_key(tensors[i]); };
  if (!std::ranges::is_sorted(order, {}, key)) std::ranges::stable_sort(order, {}, key);
  for (size_t i = 1; i < order.size(); ++i) {
    if (key(order[i - 1]) == key(order[i])) first[order[i]] = first[order[i - 1]];
  }
  return first;
}

bool same_values(const StoredTensor& a, const StoredTensor& b) {
  if (a.sizes != b.sizes) return false;
  if (a.has_elements_of(b)) return true;
  // A meta tensor with the strides of `b` tells where each piece of `a` lies in it.
  const at::Tensor layout = at::empty_strided(b.sizes, b.strides, at::kMeta);
  bool same = true;
  a.for_each_piece(layout, [&](const StoredTensor& piece, const at::Tensor& part) {
    if (!same) return;
    StoredTensor other = b;
    other.sizes = piece.sizes;
    other.start += part.storage_offset() * at::elementSize(b.dtype);
    const at::Tensor x = read_dense(piece);
    const at::Tensor y = read_dense(other);
    same = a.dtype == b.dtype ? std::ranges::equal(bytes_of(x), bytes_of(y))
                              : at::allclose(x.to(at::kComplexDouble), y.to(at::kComplexDouble), 0,
                                             0, /*equal_nan=*/true);
  });
  return same;
}

void read_all_into(const std::vector<std::pair<const StoredTensor*, at::Tensor>>& jobs) {
  std::vector<std::pair<StoredTensor, at::Tensor>> pieces;
  uint64_t total = 0;
  for (const auto& [stored, target] : jobs) {
    // Conversions use LibTorch's own threads, and a device's copies belong on the caller's stream.
    if (!stored->matches_memory_of(target) || stored->blob->inflate) {
      stored->read_into(target);
      continue;
    }
    total += stored->extent();
    stored->for_each_piece(target.detach(), [&](const StoredTensor& piece, const at::Tensor& part) {
      pieces.emplace_back(piece, part);
    });
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pieces.size(); i = next++)
      pieces[i].first.read_into(pieces[i].second);
  };
  // Four reads in flight keep a disk busy, however few the cores.
  const uint64_t readers = debug_mode() ? 1 : std::clamp<uint64_t>(total / kPieceBytes, 1, 4);
  std::vector<std::future<void>> helpers;
  for (uint64_t i = 1; i < readers; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace torchrig::detail
