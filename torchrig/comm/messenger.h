#pragma once

#include <future>
#include <map>

#include "torchrig/comm/transports/c10d_backends.h"

namespace torchrig::detail {

/// Carries tensors between two ranks, over Gloo and through host memory. Gloo's wait for a message
/// cannot be polled or interrupted, so each message has a thread that can be abandoned. Both ends
/// count their messages, which pairs them in whatever order those threads run.
///
/// One thread calls it at a time.
class Messenger {
 public:
  explicit Messenger(BackendPtr gloo) : gloo_(std::move(gloo)) {}

  /// The result is undefined.
  std::shared_future<at::Tensor> send(const at::Tensor& tensor, int to);
  /// The result is a new tensor on the CPU, of the sender's dtype and shape.
  std::shared_future<at::Tensor> receive(int from);

 private:
  BackendPtr gloo_;
  std::map<int, uint32_t> sent_;
  std::map<int, uint32_t> received_;
};

}  // namespace torchrig::detail
