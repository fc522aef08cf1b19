#include "torchrig/core/tensors.h"

#include <unordered_map>

#include <c10/util/hash.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "torchrig/core/storage.h"

namespace torchrig::detail {
namespace {

// A tensor has room for one hook, so ours holds a list, and whatever hook it displaced.
struct GradientHooks : torch::autograd::PostAccumulateGradHook {
  struct Entry {
    std::weak_ptr<void> owner;
    std::function<void(const at::Tensor&)> hook;
  };
  std::unique_ptr<PostAccumulateGradHook> foreign;
  std::vector<Entry> entries;

  void operator()(const at::Tensor& leaf) override {
    if (foreign) (*foreign)(leaf);
    for (const Entry& entry : entries) {
      if (const auto alive = entry.owner.lock()) entry.hook(leaf);
    }
  }
};

}  // namespace

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::span<std::byte> bytes_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

at::Tensor plain_cpu(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

at::Tensor flat_view(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1});
}

bool same_dense_layout(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_non_overlapping_and_dense()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.sizes()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

int64_t element_span(at::IntArrayRef sizes, at::IntArrayRef strides) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  int64_t span = 1;
  for (size_t d = 0; d < sizes.size(); ++d) span += (sizes[d] - 1) * strides[d];
  return span;
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  // The accumulator remembers the dtype and device that it was made for.
  if (auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
      meta != nullptr && (tensor.dtype() != data.dtype() || tensor.device() != data.device())) {
    const std::scoped_lock lock(meta->mutex_);
    meta->grad_accumulator_.reset();
  }
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

Address address_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.numel() == 0) return {.space = tensor.unsafeGetTensorImpl()};
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const auto base = is_absent(tensor.storage()) ? 0 : reinterpret_cast<uintptr_t>(storage->data());
  return {.space = base == 0 ? storage : nullptr,
          .byte = base + tensor.storage_offset() * tensor.element_size()};
}

bool same_elements(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_same(b)) return true;
  return address_of(a) == address_of(b) && a.device() == b.device() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         (a.strides() == b.strides() || same_dense_layout(a, b));
}

std::vector<size_t> first_of_same(at::TensorList tensors) {
  std::unordered_multimap<size_t, size_t> seen;
  seen.reserve(tensors.size());
  std::vector<size_t> first(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Address address = address_of(tensors[i]);
    const size_t hash = c10::get_hash(address.space, address.byte, tensors[i].numel());
    const auto [begin, end] = seen.equal_range(hash);
    const auto match = std::find_if(begin, end, [&](const auto& entry) {
      return same_elements(tensors[entry.second], tensors[i]);
    });
    first[i] = match != end ? match->second : seen.emplace(hash, i)->second;
  }
  return first;
}

void after_gradient(const at::Tensor& leaf, std::weak_ptr<void> owner,
                    std::function<void(const at::Tensor&)> hook) {
  torch::autograd::impl::materialize_autograd_meta(leaf);
  auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  auto* hooks = dynamic_cast<GradientHooks*>(slot.get());
  if (hooks == nullptr) {
    auto made = std::make_unique<GradientHooks>();
    made->foreign = std::move(slot);
    hooks = made.get();
    slot = std::move(made);
  }
  std::erase_if(hooks->entries, [](const auto& entry) { return entry.owner.expired(); });
  hooks->entries.push_back({std::move(owner), std::move(hook)});
}

bool has_foreign_gradient_hook(const at::Tensor& leaf) {
  const auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  const auto* hooks = dynamic_cast<const GradientHooks*>(slot.get());
  return hooks != nullptr ? hooks->foreign != nullptr : slot != nullptr;
}

void drop_gradient_hooks(const at::Tensor& leaf, const void* owner) {
  if (torch::autograd::impl::get_autograd_meta(leaf) == nullptr) return;
  const auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  if (auto* hooks = dynamic_cast<GradientHooks*>(slot.get())) {
    std::erase_if(hooks->entries, [&](const auto& e) { return e.owner.lock().get() == owner; });
  }
}

void add_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  at::Tensor& total = leaf.mutable_grad();
  if (!total.defined()) {
    total = std::move(gradient);
  } else {
    // Only a dense tensor can take both kinds of term.
    total = total.is_sparse() ? gradient.add(total) : total.add(gradient);
  }
}

void accumulate_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  add_gradient(leaf, std::move(gradient));
  if (const auto& hooks = torch::autograd::impl::post_acc_grad_hooks(leaf)) (*hooks)(leaf);
}

}  // namespace torchrig::detail
