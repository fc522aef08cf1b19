#pragma once

#include "torchrig/pool/residency.h"

namespace torchrig::detail {

/// The state behind a ModelPool. Its handles and its training task keep it alive too.
struct Pool : PoolResources {
  using PoolResources::PoolResources;

  TicketLock ticket_lock{changed};
  Placement placement{*this};
  Workspace workspace{*this};
  Residency residency{*this, placement, workspace};
};

}  // namespace torchrig::detail
