#pragma once

#include <string>
#include <vector>

#include <c10/core/ScalarType.h>

#pragma GCC visibility push(default)
namespace torchrig {

/// An input or an output. A size of -1 may be anything.
struct ServedTensor {
  std::string name;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape = {};
};

struct ServedSignature {
  std::vector<ServedTensor> inputs;
  std::vector<ServedTensor> outputs;
  /// Above 1, waiting requests are joined along their first dimension, up to this many rows. Set it
  /// only if each row of the outputs depends on the same row of the inputs alone.
  int64_t max_batch = 1;
  /// Whether all clients are meant to share what the model writes to itself. If not, a request in
  /// which a pooled module would write to its own tensors is refused.
  bool shared_state = false;
};

}  // namespace torchrig
#pragma GCC visibility pop
