#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <variant>

#include "torchrig/pool/pooled_variant.h"

namespace torchrig::detail {

/// The state behind a variant's handles: its latest source, and the version that calls get. Any
/// thread may use it.
class VariantSlot : Immovable {
 public:
  using Origin = std::variant<std::filesystem::path, NamedTensors>;

  VariantSlot(std::shared_ptr<PoolEntry> base, const std::filesystem::path& path,
              VariantOptions options);

  /// Throws, and changes nothing, unless it fits. Inside a pooled call or a training step the base
  /// cannot be called, so the next call of the variant does the rest.
  void replace(const Origin& origin);
  /// The latest that was made, which may be out of date.
  std::shared_ptr<const PooledVariant> latest() const;
  bool is_up_to_date() const;
  /// Makes a new version if the source was replaced, or if `stale` is still the latest.
  std::shared_ptr<const PooledVariant> ready(const PooledVariant* stale = nullptr);
  bool file_has_changed() const;

 private:
  struct Source {
    /// A file is read again for each version, since the pool closes the one that a version has.
    std::filesystem::path path;
    FileStamp stamp;
    VariantSource read;
    /// The base's, when the first version was made from it.
    std::optional<NotedDigest> digest = {};
  };

  void make_version(const std::shared_ptr<Source>& source, bool is_new);

  const std::shared_ptr<PoolEntry> base_;
  const VariantOptions options_;
  const std::string name_;
  /// Held while a version is made, and never inside a call. It comes before `mutex_`.
  std::mutex making_;
  mutable std::mutex mutex_;
  std::shared_ptr<Source> source_;
  std::shared_ptr<Source> source_of_latest_;
  std::shared_ptr<const PooledVariant> latest_;
};

/// Runs `body` as a call of the base in which each row has its variant, or with one slot all rows.
/// A null one is the base itself. It tries again if the base or a file has changed before the call.
void call_variants(PoolEntry& base, const std::vector<VariantSlot*>& rows,
                   const std::function<void(LocalWeights*)>& body);

}  // namespace torchrig::detail
