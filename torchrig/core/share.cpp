#include "torchrig/core/share.h"

#include <ATen/ATen.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

std::shared_ptr<Share> find_share(const c10::StorageImpl* storage) {
  const auto found = Ownership::find<std::weak_ptr<Share>>(storage);
  return found ? found->lock() : nullptr;
}

void refuse_write(c10::StorageImpl* storage) {
  fail(find_share(storage)->refusal_of_writes());
}

constexpr const char* kStockOptimizerCure =
    " A stock optimizer cannot step it directly: wrap that in a rig::Optimizer.";

}  // namespace

void Holders::together(const char* what, const std::function<void()>& work) {
  of_first_rank(what, [&] {
    work();
    return std::string();
  });
}

void Holders::require_same(const char* what, const std::string& text, const char* complaint) {
  const size_t own = std::hash<std::string>()(text);
  const std::string first = of_first_rank(what, [&] { return std::to_string(own); });
  together(what, [&] {
    if (first != std::to_string(own)) fail(complaint);
  });
}

Share::Share(at::TensorList handles, Parts parts)
    : parts_(std::move(parts)),
      storage_(handles[0].storage().getWeakStorageImpl()),
      whole_numel_(handles[0].numel()),
      absence_(concat(quote(name()),
                      " is fully sharded, so its values are not on this rank. Use it in an "
                      "operator within a call through the wrapper, as in model(x) or "
                      "model.run(), or have all ranks open model.gather().",
                      kStockOptimizerCure)) {
  for (const at::Tensor& handle : handles) {
    if (!handle.is_inference())
      versions_.push_back(handle.unsafeGetTensorImpl()->version_counter());
  }
}

std::shared_ptr<Share> Share::make(at::TensorList handles, Parts parts) {
  auto share = std::make_shared<Share>(handles, std::move(parts));
  share->ownership_.emplace(handles[0].storage(), std::weak_ptr(share));
  share->rest();
  return share;
}

std::shared_ptr<Share> Share::of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage()
             ? find_share(tensor.storage().unsafeGetStorageImpl())
             : nullptr;
}

std::shared_ptr<Share> Share::unless_gathered(const at::Tensor& tensor) {
  auto share = of(tensor);
  return share && !share->is_gathered_ ? share : nullptr;
}

c10::Storage Share::storage() const {
  return {storage_.lock()};
}

void Share::require_not_gathered() const {
  if (is_gathered_) fail(quote(name()), " is gathered. End the scope of gather() first.");
}

void Share::require_values() const {
  if (!has_values()) fail(lack_);
}

const at::Tensor& Share::values() const {
  require_not_gathered();
  require_values();
  return parts_.values;
}

const at::Tensor& Share::values_to_write() {
  require_not_gathered();
  parts_.holders->before_write();
  for (c10::VariableVersion& version : versions_) version.bump();
  if (!std::exchange(lack_, {}).empty()) rest();
  return parts_.values;
}

void Share::assign(const at::Tensor& handle, const at::Tensor& whole) {
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  const at::Tensor ordered =
      same_dense_layout(whole, handle)
          ? whole
          : at::empty_strided(handle.sizes(), handle.strides(), whole.options()).copy_(whole);
  values_to_write().copy_(flat_view(ordered).narrow(0, begin(), memory().numel()));
}

void Share::lose_values(const std::string& why) {
  lack_ = concat(quote(name()), ' ', why);
  rest();
}

void Share::bind(const at::Tensor& flat, bool is_gathered) {
  is_gathered_ = is_gathered;
  make_present(
      storage(), flat.data_ptr(),
      std::make_shared<std::pair<at::Tensor, std::shared_ptr<Share>>>(flat, shared_from_this()));
}

void Share::rest() {
  is_gathered_ = false;
  const c10::Storage own = storage();
  if (has_values() && common().defined() && can_refuse_writes()) {
    make_present(own, common().data_ptr(), shared_from_this());
    refuse_writes(own, &refuse_write);
  } else {
    make_absent(own, has_values() ? absence_ : lack_, shared_from_this());
  }
}

std::string Share::refusal_of_writes() const {
  return concat(quote(name()),
                " is fully sharded, so one rank can neither write to it nor take a pointer to "
                "write through. Have all ranks open model.gather(), and do it in there.",
                kStockOptimizerCure);
}

at::Tensor sharded_like(const at::Tensor& handle, const at::Tensor& values) {
  const auto model = Share::of(handle);
  at::Tensor made = without_memory(handle.sizes(), handle.strides(), values.options());
  Share::make(made, {model->name(), model->holders(), values, model->begin()});
  return made;
}

std::shared_ptr<Holders> holders_of(at::TensorList tensors) {
  std::shared_ptr<Share> first;
  for (const at::Tensor& tensor : tensors) {
    const auto share = Share::unless_gathered(tensor);
    if (!first) first = share;
    if (share && share->holders()->world_ranks() != first->holders()->world_ranks()) {
      fail(quote(first->name()), " and ", quote(share->name()),
           " are fully sharded among different ranks. Take their modules one at a time.");
    }
  }
  return first ? first->holders() : nullptr;
}

void require_unsharded(const at::Tensor& tensor, const std::string& name, const char* cure) {
  if (const auto share = Share::of(tensor))
    fail(quote(name.empty() ? share->name() : name), " is fully sharded. ", cure);
}

}  // namespace torchrig::detail
