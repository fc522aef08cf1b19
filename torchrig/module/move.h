#pragma once

#include <functional>
#include <type_traits>

#include "torchrig/module/module_view.h"
#include "torchrig/module/ties.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Moves parameters, gradients and buffers in place, and then runs `after_move`. Tensors that
/// shared memory still do. If the move or the hook throws, the tensors are as they were, so both
/// copies exist until the hook returns.
void move_to(const ModuleView& module, at::Device device,
             const std::function<void()>& after_move = {});

/// The same for a floating-point or complex dtype. Integer and boolean tensors keep theirs, and so
/// do complex ones unless `dtype` is complex.
void move_to(const ModuleView& module, at::ScalarType dtype,
             const std::function<void()>& after_move = {});

namespace detail {
/// A module's distinct parameters and ties at one moment, to compare with after a move.
class ParameterCensus {
 public:
  explicit ParameterCensus(const ModuleView& module);
  void warn_if_changed(const ModuleView& module) const;

 private:
  size_t distinct_;
  Ties ties_;
};
}  // namespace detail

/// Runs anyone's own `move`, then `after_move`, and returns what `move` returned. If the number of
/// distinct parameters has changed, it warns on rank zero with the names that came apart.
template <typename Move>
decltype(auto) validate_parameters(const ModuleView& module, Move&& move,
                                   const std::function<void()>& after_move = {}) {
  const detail::ParameterCensus before(module);
  const auto check = [&] {
    if (after_move) after_move();
    before.warn_if_changed(module);
  };
  if constexpr (std::is_void_v<std::invoke_result_t<Move>>) {
    std::forward<Move>(move)();
    check();
  } else {
    decltype(auto) result = std::forward<Move>(move)();
    check();
    return result;
  }
}

}  // namespace torchrig
#pragma GCC visibility pop
