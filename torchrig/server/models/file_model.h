#pragma once

#include "torchrig/server/models/circuit_breaker.h"
#include "torchrig/server/models/folder.h"
#include "torchrig/server/models/model_host.h"

namespace torchrig::detail {

/// One version of a model in the folder. The front has its weights in the pool, and its backend to
/// check requests with. It runs in a worker, or in this process if there are none.
class FileModel : public ServedModel {
 public:
  /// Throws Error or FileHasChanged.
  FileModel(ModelHost& host, std::string name, const VersionFiles& files);

  void check(const ServedMethod& method, const TensorsByName& inputs) const override;
  Outcome run(const Invocation& call) override;
  std::string obstacle() const override;
  ResidencyStatistics residency() const override;

  /// Brings in its weights, as far as they fit, and has each worker load it.
  void warm(bool pins);
  /// Ends that, though its weights stay until their room is needed.
  void cool();
  /// Frees its weights, unless it is pinned.
  void evict();

  bool is_warm() const { return is_warm_; }
  bool is_pinned() const { return is_pinned_; }
  /// Whether a call has needed its file, and found another.
  bool is_outdated() const { return is_outdated_; }

 private:
  void choose_sequencing(const Description& description);
  Outcome run_here(const Invocation& call);
  Outcome run_in_worker(const Invocation& call);
  StatusError record_loss(const WorkerLost& lost, bool counts);

  ModelHost& host_;
  std::string name_;
  /// Null for native code that runs in workers.
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<RemoteModel> remote_;
  CircuitBreaker breaker_;
  std::atomic<int64_t> workers_lost_ = 0;
  std::atomic<bool> is_warm_ = false;
  std::atomic<bool> is_pinned_ = false;
  std::atomic<bool> is_outdated_ = false;
};

}  // namespace torchrig::detail
