#include "torchrig/module/share_files.h"

#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

constexpr const char* kShardedSave = "save() of a fully sharded model";

at::Tensor gather_for_file(const at::Tensor& tensor) {
  const auto share = Share::of(tensor);
  const at::Tensor flat =
      share->common().defined() ? share->common() : share->holders()->gather(kShardedSave, *share);
  return flat.as_strided(tensor.sizes(), tensor.strides(),
                         flat.storage_offset() + tensor.storage_offset());
}

// The first rank names each tensor by its place in the list, and ends with an empty text.
void write_and_lead(Holders& holders, const NamedTensors& tensors,
                    const std::function<void(const ValuesOf&)>& write) {
  std::unordered_map<const void*, size_t> places;
  for (size_t i = 0; i < tensors.size(); ++i) places.emplace(tensors[i]->unsafeGetTensorImpl(), i);
  std::exception_ptr failure;
  try {
    write([&](const at::Tensor& tensor) {
      if (!Share::unless_gathered(tensor)) return tensor;
      holders.of_first_rank(
          kShardedSave, [&] { return std::to_string(places.at(tensor.unsafeGetTensorImpl())); });
      return gather_for_file(tensor);
    });
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  holders.together(kShardedSave, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace

void read_into_share(const StoredTensor& stored, const at::Tensor& handle, Share& share) {
  const NoInterception hidden;
  const c10::InferenceMode any_target;
  const at::Tensor& values = share.values_to_write();
  if (values.numel() == 0) return;
  StoredTensor rows = stored;
  int64_t skipped = 0;
  for (int64_t d = 0; d < handle.dim(); ++d) {
    const int64_t row = handle.stride(d);
    if (handle.size(d) == 1 || row * handle.size(d) != handle.numel()) continue;
    const int64_t first = share.begin() / row;
    rows.sizes[d] = ((share.begin() + values.numel() + row - 1) / row) - first;
    rows.start += first * rows.strides[d] * at::elementSize(rows.dtype);
    skipped = first * row;
  }
  if (rows.numel() == values.numel()) {
    rows.read_into(values.as_strided(rows.sizes, handle.strides()));
    return;
  }
  const at::Tensor read = at::empty_strided(rows.sizes, handle.strides(), handle.scalar_type());
  rows.read_into(read);
  values.copy_(flat_view(read).narrow(0, share.begin() - skipped, values.numel()));
}

void copy_share(const Share& from, const at::Tensor& from_handle, Share& to,
                const at::Tensor& to_handle) {
  if (from.whole_numel() != to.whole_numel() || from.begin() != to.begin() ||
      from.memory().numel() != to.memory().numel() || !same_dense_layout(from_handle, to_handle)) {
    fail(quote(from.name()), " and ", quote(to.name()),
         " are fully sharded in different ways. Load from a file, or from within gather().");
  }
  const at::Tensor& values = from.values();
  to.values_to_write().copy_(values);
}

void write_with_shares(const NamedTensors& tensors,
                       const std::function<void(const ValuesOf&)>& write) {
  const NoInterception hidden;
  const auto require_values = [&] {
    for (const auto& item : tensors) {
      const auto share = Share::of(*item);
      // In gather(), what has not been written yet is NaN.
      if (share && !share->has_values() &&
          (!share->is_gathered() || item->isnan().any().item<bool>()))
        share->require_values();
    }
  };
  const auto holders = holders_of(tensors.values());
  if (!holders) {
    require_values();
    return write(std::identity());
  }
  holders->require_same(
      kShardedSave, c10::Join("\n", tensors.keys()),
      "The ranks are saving different tensors. Give save() the same module and options.");
  holders->together(kShardedSave, require_values);
  if (holders->is_first_rank()) return write_and_lead(*holders, tensors, write);
  const auto next = [&] {
    return holders->of_first_rank(kShardedSave, [] { return std::string(); });
  };
  for (std::string place = next(); !place.empty(); place = next())
    gather_for_file(*tensors[std::stoul(place)]);
}

}  // namespace torchrig::detail
