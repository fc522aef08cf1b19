#pragma once

#include <memory>
#include <optional>

#include <c10/util/Synchronized.h>

#include "torchrig/server/models/file_model.h"

namespace torchrig::detail {

/// What the server has seen of the base that a variant's tensors were first found beside.
struct NotedBase {
  /// Its file, and if its weights were in memory, their digest.
  FileStamp stamp = {};
  std::optional<uint64_t> whole_digest = {};
  /// Once the variant has been loaded.
  std::optional<NotedDigest> digest = {};
};

/// One version of a variant, on one loading of its base. It does not keep that alive, so thousands
/// that are not asked for hold no old program, and it is outdated when that has gone.
class VariantModel : public FolderModel {
 public:
  /// Throws Error or FileHasChanged.
  VariantModel(ModelHost& host, std::string name, const VersionFiles& files,
               const Description& description, const std::shared_ptr<FileModel>& base,
               const NotedBase& noted);

  void check(const ServedMethod& method, const TensorsByName& inputs) const override;
  Outcome run(const Invocation& call) override;
  std::string obstacle() const override;
  void cool() override;
  bool is_pinned() const override;
  bool is_outdated() const override { return is_outdated_ || base_.expired(); }
  const PooledVariant* variant() const override { return &variant_; }

 private:
  std::shared_ptr<PoolEntry> entry() const override { return variant_.block; }
  void make_warm(bool pins) override;
  std::shared_ptr<FileModel> base() const;

  std::weak_ptr<FileModel> base_;
  ProgramFile file_;
  PooledVariant variant_;
  /// Not null while it is pinned.
  c10::Synchronized<std::shared_ptr<void>> pin_of_base_;
};

}  // namespace torchrig::detail
