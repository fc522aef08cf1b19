#pragma once

#include "torchrig/pool/model_pool.h"
#include "torchrig/server/workers/worker_pool.h"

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
  int64_t max_state_bytes = 0;
  /// Past this many loaded programs, those used longest ago are dropped.
  size_t max_programs = 1000;
  /// The models that are kept warm, and those that are pinned too.
  std::vector<std::string> preload = {};
  std::vector<std::string> pin = {};
  LogOptions log = {};
};

/// The pool and the workers that the models of a folder share.
class ModelHost : Immovable {
 public:
  ModelHost(FolderOptions options, int64_t most_output_bytes);

  const FolderOptions& options() const { return options_; }
  const Log& log() const { return log_; }
  ModelPool& pool() { return pool_; }
  /// Null without workers.
  WorkerPool* worker_pool() { return worker_pool_ ? &*worker_pool_ : nullptr; }
  int64_t new_model_id() { return next_id_++; }

 private:
  FolderOptions options_;
  Log log_;
  ModelPool pool_;
  std::optional<WorkerPool> worker_pool_;
  std::atomic<int64_t> next_id_ = 0;
};

}  // namespace torchrig::detail
