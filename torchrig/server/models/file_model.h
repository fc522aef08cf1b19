#pragma once

#include "torchrig/server/models/circuit_breaker.h"
#include "torchrig/server/models/folder.h"
#include "torchrig/server/models/folder_model.h"
#include "torchrig/server/models/model_host.h"

namespace torchrig::detail {

/// One version of a program in the folder. The front has its weights in the pool, and its backend
/// to check requests with. It runs in a worker, or in this process if there are none.
class FileModel : public FolderModel, public std::enable_shared_from_this<FileModel> {
 public:
  /// Throws Error or FileHasChanged.
  FileModel(ModelHost& host, std::string name, const VersionFiles& files);

  void check(const ServedMethod& method, const TensorsByName& inputs) const override;
  /// Also for a call whose models are its variants.
  Outcome run(const Invocation& call) override;
  std::string obstacle() const override;
  ResidencyStatistics residency() const override;
  void cool() override;
  bool is_pinned() const override { return is_pinned_ || pinned_variants_ > 0; }

  // These are for its variants.
  const RemoteModel& remote() const { return *remote_; }
  const Description& description() const { return description_; }
  const std::vector<MethodFacts>& facts() const { return facts_; }
  /// Of all its parameters. See Note [Digests]. The first call needs its weights.
  uint64_t digest() const;
  /// With `pins`, it stays pinned while the result lives.
  std::shared_ptr<void> warm_for_variant(bool pins);

 private:
  std::shared_ptr<PoolEntry> entry() const override { return remote_->entry; }
  void make_warm(bool pins) override;
  void load_in_workers();
  void unpin_if_unwanted() const;
  Outcome run_here(const Invocation& call, std::span<const VariantRows> variants);
  Outcome run_in_worker(const Invocation& call, std::span<const VariantRows> variants);
  StatusError record_loss(const WorkerLost& lost, bool counts);

  Description description_;
  std::vector<MethodFacts> facts_;
  /// Null for native code that runs in workers.
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<RemoteModel> remote_;
  CircuitBreaker breaker_;
  std::atomic<int64_t> workers_lost_ = 0;
  std::atomic<bool> is_pinned_ = false;
  std::atomic<int> pinned_variants_ = 0;
};

}  // namespace torchrig::detail
