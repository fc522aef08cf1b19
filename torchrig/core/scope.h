#pragma once

#include <utility>

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// The base of objects that can be neither copied nor moved.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable(Immovable&&) = delete;
  Immovable& operator=(const Immovable&) = delete;
  Immovable& operator=(Immovable&&) = delete;
  ~Immovable() = default;
};

/// Runs a function, which must not throw, when the scope ends.
template <typename Function>
class AtExit : Immovable {
 public:
  [[nodiscard]] explicit AtExit(Function function) : function_(std::move(function)) {}
  ~AtExit() { function_(); }

 private:
  Function function_;
};

}  // namespace torchrig::detail
#pragma GCC visibility pop
