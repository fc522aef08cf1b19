#pragma once

#include <any>
#include <optional>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// An entry in the one table that says who decides about a storage's memory: a pool, a share, a
/// fully sharded model or SkipInit. Each kind of owner has a type of record. Any thread may ask.
class Ownership : Immovable {
 public:
  /// The entry lasts as long as this, and does not keep the storage alive.
  Ownership(const c10::Storage& storage, std::any record);
  ~Ownership();

  /// A copy of the storage's record of that type.
  template <typename Record>
  static std::optional<Record> find(const c10::StorageImpl* storage) {
    std::optional<Record> found;
    visit(storage, [&](const std::any& record) {
      if (const auto* wanted = std::any_cast<Record>(&record)) found = *wanted;
    });
    return found;
  }

  template <typename Record>
  static std::optional<Record> find(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return std::nullopt;
    return find<Record>(tensor.storage().unsafeGetStorageImpl());
  }

  static bool has_any(const at::Tensor& tensor) {
    bool found = false;
    visit(tensor.storage().unsafeGetStorageImpl(),
          [&](const std::any& /*record*/) { found = true; });
    return found;
  }

 private:
  static void visit(const c10::StorageImpl* storage, c10::function_ref<void(const std::any&)> see);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;  ///< Keeps its address from reuse.
  std::any record_;
};

}  // namespace torchrig::detail
