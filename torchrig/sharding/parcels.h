#pragma once

#include "torchrig/sharding/lane.h"
#include "torchrig/sharding/sharded_model.h"
#include "torchrig/sharding/use_order.h"

namespace torchrig::detail {

/// The gathered blocks that a rank has: the one in use, and those that are likely to follow it. Its
/// team's Traffic guards it.
class Parcels : Immovable {
 public:
  /// Null for a model that has gone.
  using FindModel = std::function<std::shared_ptr<ShardedModel>(int64_t number)>;

  /// `lane` must outlive this.
  explicit Parcels(Lane& lane) : lane_(lane) {}

  bool is_current(const ParcelId& id) const { return current_ == id && kept_.contains(id); }
  /// Drops those that are not needed soon, and returns those that are, and are not here.
  std::vector<ParcelId> move_to(Phase phase, const ParcelId& id, const FindModel& find_model);
  /// Starts to gather one. All ranks do, and those that did not ask for it drop it.
  void fetch(const ParcelId& id, const ShardedModel& model, bool is_wanted);
  /// Waits for a weight of the current parcel, which is flat.
  at::Tensor weight(size_t place_in_block);

  void end_phase();
  void drop(int64_t model) {
    std::erase_if(kept_, [&](const auto& entry) { return entry.first.model == model; });
  }
  /// Waits for the lane, and drops all.
  void clear();

 private:
  struct Parcel {
    std::vector<at::Tensor> weights;
    Lane::Number arrival;
  };

  Lane& lane_;
  UseOrder order_;
  std::map<ParcelId, Parcel> kept_;
  std::optional<ParcelId> current_;
};

}  // namespace torchrig::detail
