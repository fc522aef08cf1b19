#pragma once

#include "torchrig/comm/team.h"

namespace torchrig::detail {

/// Flat tensors that all ranks of a host have in common, and that go away with the last of them.
struct CommonMemory {
  /// One with the elements of each tensor that was asked for. Empty if there is a problem.
  std::vector<at::Tensor> tensors;
  /// Why there is no room, in whole sentences.
  std::string problem;
};

/// An undefined tensor among `like` gets an undefined one. A team of one gets ordinary memory, on
/// any device. Collective.
CommonMemory make_common_memory(Team& team, at::TensorList like, at::Device device);

}  // namespace torchrig::detail
