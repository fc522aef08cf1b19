#include "torchrig/core/storage.h"

#include <ATen/ops/empty.h>

#include "torchrig/core/frozen.h"
#include "torchrig/core/ownership.h"
#include "torchrig/core/private_access.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

// LibTorch 2.11 can set this flag, but neither read nor clear it.
template struct Expose<struct ThrowsOnAccess, &c10::StorageImpl::throw_on_immutable_data_ptr_>;

namespace {

bool& throws_on_access(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->*member_of(MemberTag<ThrowsOnAccess>());
}

template <typename Storage>
constexpr bool kCanRefuseWrites = requires(Storage& storage) { storage.clear_materializer(); };

template <typename Storage>
void set_refusal(Storage& storage, [[maybe_unused]] void (*refuse)(Storage*)) {
  if constexpr (kCanRefuseWrites<Storage>) {
    storage.clear_materializer();
    if (refuse != nullptr) storage.set_materializer(refuse);
  }
}

void point_at(const c10::Storage& storage, at::DataPtr memory) {
  refuse_writes(storage, nullptr);
  throws_on_access(storage) = false;
  storage.set_data_ptr_noswap(std::move(memory));
}

}  // namespace

void require_unpooled(const at::Tensor& tensor, const std::string& name) {
  if (Ownership::find<PooledStorage>(tensor)) {
    fail(quote(name),
         " is already in a pool, which owns its memory. Use that model's handle, or drop the "
         "handle first.");
  }
}

void require_changeable(const at::Tensor& tensor, const std::string& name) {
  require_unpooled(tensor, name);
  require_unfrozen(tensor);
}

void make_absent(const c10::Storage& storage, const std::string& message,
                 std::shared_ptr<void> owner) {
  make_present(storage, nullptr, std::move(owner));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

bool is_absent(const c10::Storage& storage) {
  return throws_on_access(storage);
}

bool on_one_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() &&
         a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

at::Tensor without_memory(at::IntArrayRef sizes, at::IntArrayRef strides,
                          const at::TensorOptions& options, const std::string& message) {
  at::Tensor made = at::empty({0}, options);
  made.storage().set_nbytes(element_span(sizes, strides) * made.element_size());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  make_absent(made.storage(), message);
  return made;
}

void refuse_writes(const c10::Storage& storage, void (*refuse)(c10::StorageImpl*)) {
  set_refusal(*storage.unsafeGetStorageImpl(), refuse);
}

bool can_refuse_writes() {
  return kCanRefuseWrites<c10::StorageImpl>;
}

void make_present(const c10::Storage& storage, void* memory, std::shared_ptr<void> owner) {
  if (!owner) return point_at(storage, {memory, storage.device()});
  point_at(storage, {memory, new std::shared_ptr<void>(std::move(owner)),
                     [](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); },
                     storage.device()});
}

void make_present(const c10::Storage& storage, const at::Tensor& memory) {
  point_at(storage,
           {memory.data_ptr(), new c10::Storage(memory.storage()),
            [](void* owner) { delete static_cast<c10::Storage*>(owner); }, memory.device()});
}

}  // namespace torchrig::detail
