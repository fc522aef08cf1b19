#pragma once

#include <functional>
#include <memory>

namespace torchrig::detail {

/// Whether this thread is working for a backward() or an autograd::grad().
bool is_in_backward();

/// From within backward, has `callback` run when the outermost backward() ends, if `owner` then
/// lives. A pass that a node starts from its own backward function is a part of the outer one. If
/// backward throws, nothing is called. An owner always passes the same callback, which may run more
/// often than it was asked for, and may itself ask for another.
void after_backward(const std::weak_ptr<void>& owner, const std::function<void()>& callback);

}  // namespace torchrig::detail
