#pragma once

#include <list>
#include <mutex>

#include "torchrig/sharding/gather_buckets.h"

namespace torchrig::detail {

/// Moves the weights and gradients of all fully sharded models of one team, as the ranks negotiate
/// (see Note [Negotiation]). There is one for them all, since one backward pass may go through
/// several.
///
/// The program's threads and autograd's call it, under its mutex, which is held through
/// negotiations.
class TransferScheduler : public std::enable_shared_from_this<TransferScheduler>, Immovable {
 public:
  /// While it lives, a weight's storage, or its twin's, has memory.
  class Hold : Immovable {
   public:
    /// `phase` is that of the call, and does not count in backward. It may negotiate.
    Hold(const ShardedModel::Use& use, Phase phase);
    ~Hold();

   private:
    friend class TransferScheduler;
    ShardedModel& model_;
    ShardedWeight& weight_;
    Form form_;
    bool is_bound_ = false;
  };

  /// Collective.
  static std::shared_ptr<TransferScheduler> of(const std::shared_ptr<Team>& team);
  /// At the end of an evaluation loop that `ranks` have divided: serves those with more batches.
  static void serve_until_all_are_idle(const Team& ranks);

  explicit TransferScheduler(std::shared_ptr<Team> team)
      : team_(std::move(team)), negotiation_(*team_) {}

  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  /// Gives the model its number. Collective.
  void add(ShardedModel& model);
  void remove(const ShardedModel& model);

  /// Before a call's first hold, and after its last.
  void begin_call(Phase phase);
  void end_call();
  /// For a call that has thrown.
  void abandon_call();

  /// From backward. The hold lasts until another node runs.
  void hold_for_node(const ShardedModel::Use& use);
  void open_gradient(ShardedModel& model, size_t index);
  void take_gradient(ShardedModel& model, size_t index, const at::Tensor& handle);

  /// Collective. On return all gradients are in their shares, and no rank is using a weight. All
  /// must pass one `subject`.
  void settle(uint64_t subject);
  /// Waits for this rank's transfers, and drops what it has gathered.
  void forget_weights();

 private:
  struct NodeHold {
    NodeHold(const ShardedModel::Use& use, int task_id, const void* running)
        : task(task_id), node(running), hold(use, Phase::kBackward) {}
    int task;
    const void* node;
    Hold hold;
  };

  std::shared_ptr<ShardedModel> find_model(int64_t number) const;
  at::Tensor memory_for(ShardedModel& model, const ShardedWeight& weight, Form form, Phase phase);
  /// Returns what all ranks wanted, once that has been started.
  TransferRequest negotiate(const TransferRequest& own);
  void serve(const TransferRequest& all, const TransferRequest& own);
  /// Negotiates until all ranks are done.
  void finish(TransferRequest own);

  void join_pass();
  void release_other_nodes();
  void close_gradients(bool backward_threw);
  void end_pass(TransferRequest own);

  std::shared_ptr<Team> team_;
  std::recursive_mutex mutex_;
  Negotiation negotiation_;
  /// Made for the first model that gathers.
  std::unique_ptr<CommStream> comm_stream_;
  std::unique_ptr<GatherBuckets> buckets_;
  std::map<int64_t, std::weak_ptr<ShardedModel>> models_;
  int64_t next_number_ = 0;
  /// The phase of a call that has held a weight, and has yet to wait for the others.
  std::optional<Phase> open_call_;

  /// A pass lasts from backward's first call here until the outermost backward() ends. If that
  /// throws, the pass stays open, and the next one or a step ends it.
  bool in_pass_ = false;
  int last_backward_ = -1;
  std::list<NodeHold> node_holds_;
  /// The weights with terms that wait for a negotiation, and their bytes.
  std::set<WeightId> waiting_;
  int64_t waiting_bytes_ = 0;
  CommStream::Number last_reduction_ = 0;
  /// The models of which this pass has reduced anything.
  std::set<int64_t> reduced_;
};

}  // namespace torchrig::detail
