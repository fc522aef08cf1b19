#pragma once

#include "torchrig/pool/model_pool.h"
#include "torchrig/server/worker_pool.h"

namespace torchrig::detail {

struct FolderOptions {
  std::filesystem::path folder;
  at::Device device = at::kCPU;
  int64_t capacity_bytes = 0;
  /// With 0, models run in this process.
  int workers = 0;
  /// The arguments with which this program runs run_worker().
  std::vector<std::string> worker_command = {};
  std::vector<std::string> libraries = {};
  bool trust_native_code = false;
  /// A worker that takes longer over one call is ended.
  std::chrono::milliseconds call_timeout = std::chrono::seconds(15);
};

/// Makes files into models, and has the pool and the workers that those share.
class ModelFiles : Immovable {
 public:
  explicit ModelFiles(FolderOptions options);

  /// `description` is empty if there is none. Throws Error or FileHasChanged.
  std::shared_ptr<ServedModel> load(const std::string& name, const std::filesystem::path& path,
                                    const FileStamp& stamp,
                                    const std::filesystem::path& description);

  const FolderOptions& options() const { return options_; }
  ModelPool& pool() { return pool_; }
  /// Null without workers.
  WorkerPool* worker_pool() { return worker_pool_ ? &*worker_pool_ : nullptr; }

 private:
  FolderOptions options_;
  ModelPool pool_;
  std::optional<WorkerPool> worker_pool_;
  std::atomic<int64_t> next_id_ = 0;
};

}  // namespace torchrig::detail
