#pragma once

#include "torchrig/sharding/comm_stream.h"
#include "torchrig/sharding/sharded_model.h"
#include "torchrig/sharding/use_order.h"

namespace torchrig::detail {

/// The gathered blocks that a rank has: the one in use, and those that are likely to follow it. Its
/// team's TransferScheduler guards it.
class GatherBuckets : Immovable {
 public:
  /// Null for a model that has gone.
  using FindModel = std::function<std::shared_ptr<ShardedModel>(int64_t number)>;

  /// `comm_stream` must outlive this.
  explicit GatherBuckets(CommStream& comm_stream) : comm_stream_(comm_stream) {}

  bool is_current(const GatherBucketId& id) const { return current_ == id && kept_.contains(id); }
  /// Drops those that are not needed soon, and returns those that are, and are not here.
  std::vector<GatherBucketId> move_to(Phase phase, const GatherBucketId& id,
                                      const FindModel& find_model);
  /// Starts to gather one. All ranks do, and those that did not ask for it drop it.
  void fetch(const GatherBucketId& id, const ShardedModel& model, bool is_wanted);
  /// Waits for a weight of the current bucket, which is flat.
  at::Tensor weight(size_t place_in_block);

  void end_phase();
  void drop(int64_t model) {
    std::erase_if(kept_, [&](const auto& entry) { return entry.first.model == model; });
  }
  /// Waits for the communication stream, and drops all.
  void clear();

 private:
  struct GatherBucket {
    std::vector<at::Tensor> weights;
    CommStream::Number arrival;
  };

  CommStream& comm_stream_;
  UseOrder order_;
  std::map<GatherBucketId, GatherBucket> kept_;
  std::optional<GatherBucketId> current_;
};

}  // namespace torchrig::detail
