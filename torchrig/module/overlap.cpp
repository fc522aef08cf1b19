#include "torchrig/module/overlap.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

using ByteRange = std::pair<uintptr_t, uintptr_t>;

// Appends the gapless runs of bytes that make up a strided tensor.
void add_runs(const at::Tensor& tensor, std::vector<ByteRange>& runs) {
  std::vector<int64_t> dims(tensor.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, {}, [&](int64_t d) { return tensor.stride(d); });
  std::vector<uintptr_t> starts{address_of(tensor).byte};
  uintptr_t length = tensor.element_size();
  for (const int64_t d : dims) {
    const uintptr_t step = tensor.stride(d) * tensor.element_size();
    if (step <= length) {
      length += step * (tensor.size(d) - 1);
      continue;
    }
    const size_t count = starts.size();
    for (int64_t k = 1; k < tensor.size(d); ++k) {
      for (size_t i = 0; i < count; ++i) starts.push_back(starts[i] + k * step);
    }
  }
  for (const uintptr_t start : starts) runs.emplace_back(start, start + length);
}

}  // namespace

std::vector<std::vector<size_t>> overlap_sets(at::TensorList tensors) {
  struct Extent {
    std::tuple<const void*, at::DeviceType, at::DeviceIndex, at::ScalarType> space;
    ByteRange bytes;
    size_t index;
    auto operator<=>(const Extent&) const = default;
  };
  std::vector<Extent> extents;
  extents.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& t = tensors[i];
    const Address address = address_of(t);
    const int64_t span = t.has_storage() ? element_span(t.sizes(), t.strides()) : 1;
    extents.push_back({{address.space, t.device().type(), t.device().index(), t.scalar_type()},
                       {address.byte, address.byte + span * t.element_size()},
                       i});
  }
  std::sort(extents.begin(), extents.end());
  std::vector<std::vector<size_t>> sets;
  uintptr_t end = 0;
  for (size_t i = 0; i < extents.size(); ++i) {
    if (i == 0 || extents[i].space != extents[i - 1].space || extents[i].bytes.first >= end) {
      sets.emplace_back();
      end = 0;
    }
    sets.back().push_back(extents[i].index);
    end = std::max(end, extents[i].bytes.second);
  }
  return sets;
}

int64_t count_distinct_elements(at::TensorList tensors) {
  int64_t count = 0;
  for (const auto& set : overlap_sets(tensors)) {
    const at::Tensor& first = tensors[set.front()];
    if (std::ranges::all_of(set, [&](size_t i) { return same_elements(first, tensors[i]); })) {
      count += first.numel();
      continue;
    }
    std::vector<ByteRange> runs;
    for (const size_t i : set) add_runs(tensors[i], runs);
    std::ranges::sort(runs);
    uintptr_t counted_to = 0;
    for (const auto& [begin, end] : runs) {
      if (end <= counted_to) continue;
      count += static_cast<int64_t>(end - std::max(begin, counted_to)) / first.element_size();
      counted_to = end;
    }
  }
  return count;
}

}  // namespace torchrig::detail
