#include "torchrig/sharding/construction.h"

#include <ATen/ATen.h>

#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {
namespace {

// Smaller weights are not worth a message each.
constexpr size_t kLeastCutBytes = 16 << 10;
// A tensor is registered soon after it is made, so older ones that need no gradient are forgotten.
constexpr size_t kMostOtherTensors = 64;

std::vector<at::Tensor> dense_tensors_among(std::span<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (item.isTensor() && item.toTensor().defined() && item.toTensor().has_storage() &&
          !item.toTensor().is_meta() && item.toTensor().storage().nbytes() >= kLeastCutBytes)
        tensors.push_back(item.toTensor());
    }
  }
  return tensors;
}

}  // namespace

void Construction::intercept(OperatorCall& call) {
  std::vector<at::Tensor> in_use = dense_tensors_among(call.arguments());
  for (const at::Tensor& tensor : in_use) restore(tensor);
  call.proceed();
  std::ranges::move(dense_tensors_among(call.results()), std::back_inserter(in_use));
  for (const at::Tensor& tensor : in_use) touch(tensor, false);
  if (!in_use.empty()) cut_oldest(in_use);
}

void Construction::touch(const at::Tensor& tensor, bool was_weight) {
  whole_.remove_if([&](const Whole& whole) {
    const bool is_it = whole.tensor.is(tensor);
    was_weight = was_weight || (is_it && whole.was_weight);
    return is_it || whole.tensor.has_gone();
  });
  whole_.push_back({TensorIdentity(tensor), was_weight});
}

bool Construction::can_cut(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.is_leaf() && tensor.is_floating_point() &&
         fills_its_storage(tensor) && !is_absent(tensor.storage()) && !Share::of(tensor) &&
         holders_.team().serves(tensor.device());
}

void Construction::cut_oldest(const std::vector<at::Tensor>& in_use) {
  std::vector<at::Tensor> weights;
  int64_t bytes = 0;
  size_t others = 0;
  for (auto next = whole_.end(); next != whole_.begin();) {
    const at::Tensor tensor = (--next)->tensor.lock();
    next->was_weight =
        next->was_weight || (tensor.defined() && tensor.requires_grad() && tensor.is_leaf());
    if (next->was_weight && can_cut(tensor)) {
      weights.push_back(tensor);
      bytes += static_cast<int64_t>(tensor.nbytes());
    } else if (++others > kMostOtherTensors) {
      next = whole_.erase(next);
    }
  }
  std::ranges::reverse(weights);
  for (const at::Tensor& weight : weights) {
    if (bytes <= most_whole_bytes_) break;
    if (std::ranges::any_of(in_use, [&](const at::Tensor& t) { return on_one_storage(t, weight); }))
      continue;
    if (!is_absent(weight.storage())) cut(weight);
    bytes -= static_cast<int64_t>(weight.nbytes());
  }
}

void Construction::cut(const at::Tensor& weight) {
  const Unobserved plain;
  const at::Tensor flat = flat_view(weight.variable_data());
  holders_.all()->broadcast(concat("cut ", cuts_made_, " in a fully sharded build"), flat, 0, true);
  const Range own = holders_.own_range(flat.numel());
  if (cuts_made_ >= next_sweep_) {
    std::erase_if(cuts_, [](const auto& entry) { return entry.second.storage.expired(); });
    next_sweep_ = cuts_made_ + (std::ssize(cuts_) / 16);
  }
  cuts_.insert_or_assign(
      weight.storage().unsafeGetStorageImpl(),
      Cut{TensorIdentity(weight), weight.storage().getWeakStorageImpl(), flat.numel(),
          flat.slice(0, own.begin, own.end).clone(), cuts_made_++});
  make_absent(weight.storage(),
              "fully_shard() has cut this weight while its module is being built. Reach it through "
              "an operator, and not by its pointer.");
  whole_.remove_if([&](const Whole& whole) { return whole.tensor.is(weight); });
}

void Construction::restore(const Cut& cut) {
  const c10::Storage storage(cut.storage.lock());
  // load() gives an absent storage new memory, and fills that.
  if (!storage || !is_absent(storage)) return;
  const std::string call = concat("gather ", cut.number, " in a fully sharded build");
  make_present(storage, holders_.gather_flat(call.c_str(), cut.numel, cut.share));
  if (const at::Tensor weight = cut.weight.lock(); weight.defined()) touch(weight, true);
}

void Construction::restore(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  if (const auto entry = cuts_.extract(tensor.storage().unsafeGetStorageImpl()))
    restore(entry.mapped());
}

void Construction::restore_rest() {
  std::map<int64_t, Cut> in_order;
  for (auto& entry : std::exchange(cuts_, {})) in_order.emplace(entry.second.number, entry.second);
  for (const auto& entry : in_order) restore(entry.second);
}

at::Tensor Construction::release_share(const at::Tensor& weight) {
  const auto found = cuts_.find(weight.storage().unsafeGetStorageImpl());
  if (found == cuts_.end()) return {};
  if (!is_absent(weight.storage()) || !fills_its_storage(weight) ||
      weight.dtype() != found->second.share.dtype()) {
    restore(weight);
    return {};
  }
  return cuts_.extract(found).mapped().share;
}

}  // namespace torchrig::detail
