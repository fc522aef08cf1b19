#include "torchrig/core/storage.h"

#include <mutex>
#include <unordered_set>

#include "torchrig/core/private_access.h"
#include "torchrig/core/text.h"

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

// The storages that any pool owns, for any thread to ask about.
struct PooledStorages {
  std::mutex mutex;
  std::unordered_set<const void*> all;
};

PooledStorages& pooled_storages() {
  static auto& pooled = *new PooledStorages;  // Never freed: a model's handle may be a static too.
  return pooled;
}

}  // namespace

void set_pooled(const c10::Storage& storage, bool pooled) {
  const std::scoped_lock lock(pooled_storages().mutex);
  if (pooled) {
    pooled_storages().all.insert(storage.unsafeGetStorageImpl());
  } else {
    pooled_storages().all.erase(storage.unsafeGetStorageImpl());
  }
}

void require_unpooled(const at::Tensor& tensor, const std::string& name) {
  const std::scoped_lock lock(pooled_storages().mutex);
  if (tensor.has_storage() &&
      pooled_storages().all.contains(tensor.storage().unsafeGetStorageImpl())) {
    fail(quote(name),
         " is already in a pool, which owns its memory. Use that model's handle, or drop the "
         "handle first.");
  }
}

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
