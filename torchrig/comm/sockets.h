#pragma once

#include <chrono>
#include <string>

#include "torchrig/core/posix.h"

namespace torchrig::detail {

/// Listens on `address` if that is loopback, and otherwise on all interfaces. Port 0 is any.
Descriptor listen_for_ranks(const std::string& address, int port);
int port_of(const Descriptor& listener);

/// The outcome of one try to connect.
struct Reach {
  std::string numeric_address;  ///< The one that answered; empty if none did.
  std::string problem;
};

/// Tries to resolve and connect once.
Reach try_connect(const std::string& address, int port, std::chrono::milliseconds patience);

/// This host's numeric address on the way to `address`. Sends nothing.
std::string own_address_towards(const std::string& address);

/// The same for processes that share a kernel, a host name and a network namespace.
std::string host_identity();

}  // namespace torchrig::detail
