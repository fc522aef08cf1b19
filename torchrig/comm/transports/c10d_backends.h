#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "torchrig/core/cuda_module.h"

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

/// See Note [The CUDA module].
TORCHRIG_CUDA_ENTRY void torchrig_make_nccl(const BackendSpec& spec, at::Device device,
                                            BackendPtr& made);

/// For CUDA, whether LibTorch and this build have NCCL.
bool has_device_backend(at::DeviceType type);
/// It may connect only later.
BackendPtr make_device_backend(const BackendSpec& spec, at::Device device);

/// Gives PrivateUse1 devices a backend, before any World is made.
void set_private_use_backend(BackendPtr (*make)(const BackendSpec&, at::Device));

}  // namespace torchrig::detail
