#include "torchrig/core/ownership.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

namespace torchrig::detail {
namespace {

struct OwnershipTable {
  std::mutex mutex;
  std::atomic<bool> is_empty = true;
  std::unordered_multimap<const c10::StorageImpl*, const Ownership*> by_storage;
};

OwnershipTable& ownership_table() {
  static auto& table = *new OwnershipTable;  // Never freed: a module may be a static too.
  return table;
}

}  // namespace

Ownership::Ownership(const c10::Storage& storage, std::any record)
    : storage_(storage.getWeakStorageImpl()), record_(std::move(record)) {
  OwnershipTable& table = ownership_table();
  const std::scoped_lock lock(table.mutex);
  table.by_storage.emplace(storage_._unsafe_get_target(), this);
  table.is_empty = false;
}

Ownership::~Ownership() {
  OwnershipTable& table = ownership_table();
  const std::scoped_lock lock(table.mutex);
  const auto [first, last] = table.by_storage.equal_range(storage_._unsafe_get_target());
  table.by_storage.erase(
      std::find_if(first, last, [&](const auto& entry) { return entry.second == this; }));
  table.is_empty = table.by_storage.empty();
}

void Ownership::visit(const c10::StorageImpl* storage,
                      c10::function_ref<void(const std::any&)> see) {
  OwnershipTable& table = ownership_table();
  if (table.is_empty) return;
  const std::scoped_lock lock(table.mutex);
  for (auto [next, last] = table.by_storage.equal_range(storage); next != last; ++next)
    see(next->second->record_);
}

}  // namespace torchrig::detail
