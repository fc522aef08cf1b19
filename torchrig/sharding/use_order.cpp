#include "torchrig/sharding/use_order.h"

namespace torchrig::detail {

std::optional<std::span<const GatherBucketId>> UseOrder::visit(Phase phase,
                                                               const GatherBucketId& id) {
  if (visited_.empty()) {
    start_ = {phase, id};
    next_ = 0;
  }
  visited_.push_back(id);
  const auto known = learned_.find(start_);
  if (known == learned_.end()) return std::nullopt;
  const std::span<const GatherBucketId> order = known->second;
  for (size_t i = 0; i < order.size(); ++i) {
    const size_t place = (next_ + i) % order.size();
    if (order[place] != id) continue;
    next_ = place + 1;
    return order.subspan(next_);
  }
  return std::nullopt;
}

void UseOrder::end() {
  if (!visited_.empty()) learned_[start_] = std::exchange(visited_, {});
}

}  // namespace torchrig::detail
