#include "torchrig/core/storage.h"

#include "torchrig/core/private_access.h"

namespace torchrig::detail {

// LibTorch 2.11 can set this flag, but neither read nor clear it.
template struct Expose<struct ThrowsOnAccess, &c10::StorageImpl::throw_on_immutable_data_ptr_>;

namespace {

bool& throws_on_access(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->*member_of(MemberTag<ThrowsOnAccess>());
}

void point_at(const c10::Storage& storage, at::DataPtr memory) {
  throws_on_access(storage) = false;
  storage.set_data_ptr_noswap(std::move(memory));
}

}  // namespace

void make_absent(const c10::Storage& storage, const std::string& message) {
  make_present(storage, nullptr);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

bool is_absent(const c10::Storage& storage) {
  return throws_on_access(storage);
}

void make_present(const c10::Storage& storage, void* memory) {
  point_at(storage, {memory, storage.device()});
}

void make_present(const c10::Storage& storage, const at::Tensor& memory) {
  point_at(storage,
           {memory.data_ptr(), new c10::Storage(memory.storage()),
            [](void* owner) { delete static_cast<c10::Storage*>(owner); }, memory.device()});
}

}  // namespace torchrig::detail
