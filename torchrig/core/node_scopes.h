#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace torchrig::detail {

/// The number that the next autograd node of this thread will have.
uint64_t next_node_number();

/// Makes an object that holds a thread's setting for as long as it lives.
using ScopeMaker = std::function<std::shared_ptr<void>()>;

/// Has each node that this thread has made, from the number `first` on, run its backward function
/// in a scope from `make`, for as long as `owner` lives. An owner always passes the same `make`.
///
/// This reaches nodes that no code of ours ever sees, such as a user's own autograd function. From
/// the first call on, every node of the process costs a look-up.
void scope_nodes_since(uint64_t first, const std::shared_ptr<void>& owner, const ScopeMaker& make);

}  // namespace torchrig::detail
