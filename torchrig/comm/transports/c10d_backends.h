#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace torchrig::detail {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// The ranks that a c10d backend is to connect.
struct BackendSpec {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  std::chrono::milliseconds timeout{};
  std::string own_address;
  /// What messages call each rank.
  std::vector<int> world_ranks;
};

/// Listens on `own_address`, or on the interfaces in GLOO_SOCKET_IFNAME. Collective.
BackendPtr make_gloo(const BackendSpec& spec);

/// Whether LibTorch, and this build, have NCCL.
bool has_nccl();
BackendPtr make_nccl(const BackendSpec& spec);

}  // namespace torchrig::detail
