#pragma once

#include <mutex>

#include "torchrig/core/scope.h"
#include "torchrig/exported/interpreter.h"

namespace torchrig::detail {

/// What a program computes from constants that it never writes to, once for each device and dtype
/// of autocast. Any threads may ask at once.
class FoldedConstants : Immovable {
 public:
  /// The graph takes the constants.
  FoldedConstants(Graph graph, std::vector<at::Tensor> constants, size_t value_count,
                  std::shared_ptr<const Layers> layers);

  /// The graph's outputs on that device, under this thread's autocast.
  const std::vector<c10::IValue>& on(c10::Device device) const;

 private:
  using Key = std::tuple<c10::DeviceType, c10::DeviceIndex, at::ScalarType>;

  std::shared_ptr<const Graph> graph_;
  std::vector<at::Tensor> constants_;
  size_t value_count_;
  std::shared_ptr<const Layers> layers_;
  mutable std::mutex mutex_;
  mutable std::map<Key, std::vector<c10::IValue>> placed_;
};

}  // namespace torchrig::detail
