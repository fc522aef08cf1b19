#pragma once

#include <memory>
#include <optional>

#include "torchrig/core/scope.h"
#include "torchrig/module/module_view.h"
#include "torchrig/module/parameters.h"

#pragma GCC visibility push(default)
namespace torchrig {

class Ema;

namespace detail {
/// What set_decay() was last given, if it was called.
std::optional<double>& changed_decay(const Ema& ema);
}  // namespace detail

/// An exponential moving average of a module's parameters and floating buffers, in at least
/// float32. Other buffers are copied. It starts from the module's present weights, so make it after
/// loading them, and after make_ddp() or fully_shard(). Copies refer to one average, which one
/// thread uses at a time. Of a fully sharded module it keeps shares, and all ranks apply() it
/// together.
class Ema {
  struct State;

 public:
  /// While it lives the module has the averages, and its own values wait in a copy.
  class Scope : detail::Immovable {
   public:
    ~Scope();

   private:
    friend class Ema;
    explicit Scope(std::shared_ptr<State> state);
    std::shared_ptr<State> state_;
  };

  /// The module must outlive this, and keep its names and ties. With Only::Trainable, the frozen
  /// parameters and the buffers are left out.
  Ema(const ModuleView& module, double decay, Only only = Only::All);

  /// Call after each step: average = decay * average + (1 - decay) * weight.
  void update();
  [[nodiscard]] Scope apply();
  bool is_applied() const;

  /// Starts again from the module's present weights.
  void reset();
  /// For a decay that warms up. Checkpoints restore what this has set.
  void set_decay(double decay);

  /// The averages, as the buffers of a module with the same names, for save(), load() and
  /// state_dict().
  ModuleView averages() const;

 private:
  friend std::optional<double>& detail::changed_decay(const Ema& ema);

  std::shared_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
