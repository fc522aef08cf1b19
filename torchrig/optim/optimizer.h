#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

#include "torchrig/comm/communicator.h"
#include "torchrig/core/scope.h"
#include "torchrig/optim/autocast.h"

#pragma GCC visibility push(default)
namespace torchrig {

class Optimizer;

namespace detail {
/// Is given a parameter and this rank's shard of a tensor of its state, and returns its
/// placeholder.
using NoteShard = std::function<at::Tensor(const at::Tensor& parameter, const at::Tensor& shard)>;
/// Returns some of the elements that a placeholder stands for, in its memory order.
using ReadShard =
    std::function<at::Tensor(const at::Tensor& placeholder, int64_t begin, int64_t end)>;

/// As state_dict() and load_state_dict(), but with a placeholder on the meta device for each
/// sharded tensor, so that no rank holds a whole one.
c10::IValue state_in_shards(const Optimizer& optimizer, const NoteShard& note);
void load_state_in_shards(Optimizer& optimizer, const c10::IValue& state, const ReadShard& read);
/// Call before load_state_dict(). Returns what takes that back.
std::function<void()> set_state_aside(Optimizer& optimizer);
}  // namespace detail

/// As join(loop, step), for a loop that steps through `optimizer`, after any number of backward
/// passes. A finished rank calls `step`, or without one optimizer.step(), where the others first
/// unscale, clip or step. Of several optimizers, name the one that does so first.
void join(Optimizer& optimizer, const std::function<void()>& loop,
          const std::function<void()>& step = {});

/// As in torch.amp.GradScaler.
struct LossScaleOptions {
  double initial = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  /// Overflows lower the scale no further. GradScaler has no such floor, and ends at zero.
  double minimum = 1;
};

struct OptimizerOptions {
  /// What autocast() gives. Float16 also turns dynamic loss scaling on.
  Precision precision = Precision::Float32;
  LossScaleOptions loss_scale = {};
  /// Another wrapper, whose precision and loss scale this one shares.
  Optimizer* share_scale_with = nullptr;
  /// Whether SGD, Adam, AdamW and Adagrad use ATen's fused kernels.
  bool fused = true;
  /// Whether each rank reduces, steps and keeps state for only its own shard of the parameters.
  /// After backward(), p.grad() then holds this rank's own gradient, not the mean; after clipping
  /// or step() it is scratch until zero_grad(). Clip through this wrapper. Needs a fused optimizer.
  bool sharded = false;
  /// The ranks to shard among. By default those of the model's wrapper, or else the world.
  std::optional<Communicator> communicator = {};
  /// Whether 16-bit parameters are stepped through float32 copies, with float32 state, so that
  /// updates below their precision add up. For stock optimizers but LBFGS, without loss scaling.
  bool master_weights = false;
};

/// Wraps any torch::optim::Optimizer, which must outlive it and keeps the options and the state.
/// It removes repeated parameters from the groups, so that a tied one is stepped once.
class Optimizer : detail::Immovable {
 public:
  using Closure = std::function<at::Tensor()>;

  explicit Optimizer(torch::optim::Optimizer& optimizer, const OptimizerOptions& options = {});
  ~Optimizer();

  /// The scope for the forward pass and the loss.
  [[nodiscard]] Autocast autocast() const;

  /// What to call backward() on: the loss itself unless loss scaling is on.
  at::Tensor scale_loss(const at::Tensor& loss);

  /// Removes the loss scale from the gradients. Clipping and step() do this themselves, and it
  /// happens once a step however often it is asked for.
  void unscale();

  /// Returns the norm before clipping.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2);
  void clip_grad_value(double max_value);

  /// With loss scaling, a step whose gradients overflowed is skipped, on all ranks or on none.
  void step();
  /// The closure clears the gradients, calls scale_loss(loss).backward() and returns the loss.
  /// Where LBFGS or a user's optimizer calls it, an overflow lowers the scale and calls it again,
  /// and the loss that it sees, and that is returned, is the mean over the ranks.
  at::Tensor step(const Closure& closure);

  void zero_grad(bool set_to_none = true);

  /// With loss scaling on a device, these two wait for it.
  bool step_was_skipped() const;
  double loss_scale() const;

  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  std::vector<torch::optim::OptimizerParamGroup>& param_groups() const;

  /// In the layout of Python's optimizer.state_dict(), with the loss scale and any master weights.
  /// Its tensors are the optimizer's own, not copies. When sharded it is collective, and holds the
  /// whole state.
  c10::IValue state_dict() const;
  void load_state_dict(const c10::IValue& state);

  torch::optim::Optimizer& operator*() const;
  torch::optim::Optimizer* operator->() const { return &**this; }

  friend std::ostream& operator<<(std::ostream& out, const Optimizer& optimizer);

 private:
  friend c10::IValue detail::state_in_shards(const Optimizer& optimizer,
                                             const detail::NoteShard& note);
  friend void detail::load_state_in_shards(Optimizer& optimizer, const c10::IValue& state,
                                           const detail::ReadShard& read);
  friend std::function<void()> detail::set_state_aside(Optimizer& optimizer);
  friend void join(Optimizer& optimizer, const std::function<void()>& loop,
                   const std::function<void()>& step);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
