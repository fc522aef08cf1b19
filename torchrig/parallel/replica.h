#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "torchrig/parallel/averager.h"
#include "torchrig/parallel/batch_norm_interceptor.h"
#include "torchrig/parallel/drift.h"

// Note [Passes]
// A replica's pass begins when backward, outside no_sync(), first adds to one of its gradients, so
// no forward call needs to be tracked. It ends, with the reduction, when the outermost backward()
// does. If that throws, the pass stays open: the next backward() goes on with it, or a step ends
// it.
namespace torchrig::detail {

/// One rank's copy of a wrapped module. On a team of one it does nothing but say whose the
/// parameters are. Its hooks run on autograd's threads, under its mutex.
class Replica : public std::enable_shared_from_this<Replica>, Immovable {
 public:
  /// Collective.
  Replica(std::shared_ptr<Team> team, const ModuleView& module, const DdpOptions& options);

  /// Installs the hooks and registers it, once a shared_ptr owns it.
  void attach();

  /// A replica for tensors that are stepped with this one's, and are in no other. It keeps to this
  /// one's no_sync(), has a pass whenever this one does, and ends its work when this one has gone.
  /// Their gradients so far are averaged at once. Collective.
  std::shared_ptr<Replica> add_follower(at::TensorList tensors);
  /// For a follower: whether its leader has gone, or a later replica has any of its tensors.
  bool is_superseded() const;

  /// Gives all ranks the parameters and buffers of one.
  void broadcast_state(int root);

  /// Ends the open passes of the replicas that `chosen` accepts, in the order of their numbers.
  static void end_passes(const std::function<bool(const Replica&)>& chosen);

  /// Takes part in the other ranks' pass, and adds nothing to the gradients that it has.
  void shadow_pass(int first_active_rank);
  void clear_gradients();

  /// As on Averager.
  at::Tensor norm_of(const at::Tensor& gradient);

  bool has_any(at::TensorList parameters) const;
  bool checks_drift() const { return drift_ && !has_lost_its_leader(); }
  /// Whether backward has added to one of these gradients since the last reduction.
  bool has_own_terms(at::TensorList parameters) const;
  /// For gradients that are being cleared.
  void forget_own_terms(at::TensorList parameters);
  int64_t number() const { return number_; }
  const std::shared_ptr<Team>& team() const { return team_; }
  const DdpOptions& options() const { return options_; }
  /// Null if BatchNorm stays local.
  BatchNormInterceptor* interceptor() const { return interceptor_.get(); }

  std::atomic<int> no_sync_depth = 0;

 private:
  bool has_lost_its_leader() const { return leader_ && leader_->expired(); }
  void on_gradient(size_t index);
  void open_pass();
  void end_pass();
  void reduce(int first_active_rank);

  std::shared_ptr<Team> team_;
  DdpOptions options_;
  int64_t number_;
  std::vector<at::Tensor> state_;
  std::vector<at::Tensor> parameters_;
  std::unordered_map<const void*, size_t> index_of_;
  std::vector<at::Tensor> broadcast_buffers_;
  std::shared_ptr<BatchNormInterceptor> interceptor_;

  std::mutex mutex_;
  std::unique_ptr<Averager> averager_;
  std::unique_ptr<DriftCheck> drift_;
  std::atomic<bool> in_pass_ = false;
  std::vector<std::atomic<bool>> has_own_term_;
  std::optional<std::weak_ptr<Replica>> leader_;
  std::vector<std::weak_ptr<Replica>> followers_;
  /// Autograd's id for the backward() that last reached it, and whether that is in join().
  int last_backward_ = -1;
  bool is_joining_ = false;
};

}  // namespace torchrig::detail
