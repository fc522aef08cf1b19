#pragma once

#include "torchrig/comm/transports/c10d_transport.h"

namespace torchrig::detail {

/// Gives each rank's text to all ranks.
std::vector<std::string> gather_text(Transport& transport, int ranks, const std::string& text,
                                     Waiter& waiter);

/// Shared memory if all ranks are on one host, and shared memory within hosts with Gloo between
/// them if some are. Null if no two ranks share a host, or if memory cannot be shared, in which
/// case it warns. `gloo` must outlive the result. Collective.
std::unique_ptr<Transport> make_host_aware_transport(C10dTransport& gloo,
                                                     const std::vector<std::string>& hosts,
                                                     Waiter& waiter);

}  // namespace torchrig::detail
