#pragma once

#include <map>
#include <span>

#include "torchrig/sharding/negotiation.h"

namespace torchrig::detail {

/// Guesses which buckets come next, from the last call or pass that began as this one did. A wrong
/// guess costs only time.
class UseOrder {
 public:
  /// Returns those that followed it, or none if that is not known.
  std::optional<std::span<const GatherBucketId>> visit(Phase phase, const GatherBucketId& id);
  /// Ends the call or pass, and learns its order.
  void end();

 private:
  using Start = std::pair<Phase, GatherBucketId>;

  std::map<Start, std::vector<GatherBucketId>> learned_;
  Start start_;
  std::vector<GatherBucketId> visited_;
  size_t next_ = 0;
};

}  // namespace torchrig::detail
