#pragma once

#include <map>
#include <span>

#include "torchrig/sharding/turns.h"

namespace torchrig::detail {

/// Guesses which parcels come next, from the last call or pass that began as this one did. A wrong
/// guess costs only time.
class UseOrder {
 public:
  /// Returns those that followed it, or none if that is not known.
  std::optional<std::span<const ParcelId>> visit(Phase phase, const ParcelId& id);
  /// Ends the call or pass, and learns its order.
  void end();

 private:
  using Start = std::pair<Phase, ParcelId>;

  std::map<Start, std::vector<ParcelId>> learned_;
  Start start_;
  std::vector<ParcelId> visited_;
  size_t next_ = 0;
};

}  // namespace torchrig::detail
