#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "torchrig/comm/communicator.h"
#include "torchrig/comm/transports/shards.h"
#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// The optimizer's arithmetic, as a Reducer sees it.
class Stepper {
 public:
  /// One rank's part of a parameter and of its mean gradient, as flat views.
  struct Shard {
    size_t index;  ///< In the list that was claimed.
    at::Tensor values;
    at::Tensor gradient;
  };
  using StateChange = std::function<at::Tensor(const at::Tensor& state)>;

  virtual ~Stepper() = default;

  /// Steps every parameter that has a gradient.
  virtual void step_whole() = 0;

  /// Whether it can step a part of this parameter.
  virtual bool can_shard(const at::Tensor& parameter) const = 0;
  /// Calls `exchange`, which passes each range of each shard to the visitor once, to be stepped.
  virtual void step_shards(const std::vector<Shard>& shards,
                           const std::function<void(const ChunkVisitor&)>& exchange) = 0;
  /// Replaces each tensor of the parameter's state.
  virtual void change_state(const at::Tensor& parameter, const StateChange& change) = 0;
};

/// What happens to an optimizer's gradients once backward has made them, and all that the optimizer
/// knows of other ranks. Behind it stand the averaging that replicas do, the sharded step, and the
/// finished ranks of join(). A new way to divide the work is a new subclass.
///
/// The optimizer's thread calls it. All ranks make the same calls, since any may be collective.
class Reducer : Immovable {
 public:
  /// The mean gradients that this rank answers for, which may be changed in place.
  struct Gradients {
    std::vector<at::Tensor> tensors;
    /// The 2-norm of each, or undefined where it is not known. It may be empty.
    std::vector<at::Tensor> norms = {};
  };

  /// A sharded one is on `ranks`, or else on the team of the parameters' replica, or else on the
  /// world. `stepper` must outlive the result.
  static std::shared_ptr<Reducer> make(Stepper& stepper, at::TensorList parameters, bool sharded,
                                       const std::optional<Communicator>& ranks);

  explicit Reducer(Stepper& stepper) : stepper_(stepper) {}
  virtual ~Reducer() = default;

  /// Sets the parameters, whenever they or their memory have changed. If it throws, nothing has.
  virtual void claim(std::vector<at::Tensor> parameters) = 0;

  /// Sees to it that parameters outside any wrapper stay equal, if others are inside one. The
  /// wrapper may have come since the last call. Collective where there are any.
  virtual void cover_loose_tensors() {}

  /// Must come before the gradients are read or stepped with, and before they are cleared.
  void before_use();
  virtual void before_clearing();
  /// Clears a gradient that is not in p.grad(), and returns whether this is one.
  virtual bool clear(const at::Tensor& /*parameter*/, bool /*set_to_none*/) { return false; }

  /// Norms are asked for only where nothing has changed the gradients since backward.
  virtual Gradients gradients(bool with_norms) = 0;
  /// From the norm of gradients() to that of the whole gradient.
  virtual at::Tensor whole_norm(const at::Tensor& own, double /*norm_type*/) { return own; }
  /// Multiplies the last gradients(), by the time that anything reads them.
  virtual void scale(const Gradients& gradients, const at::Tensor& factor) = 0;
  virtual void step() = 0;

  /// From a tensor of state that is laid out like its parameter to what this rank keeps, and back.
  virtual at::Tensor kept_state(const at::Tensor& whole) const { return whole; }
  virtual at::Tensor whole_state(const at::Tensor& /*parameter*/, const at::Tensor& kept) const {
    return kept;
  }
  /// The elements, in memory order, that kept_state() keeps.
  virtual Range kept_range(int64_t numel) const { return {0, numel}; }
  virtual bool is_sharded() const { return false; }

  /// That of the first parameter.
  at::Device device() const { return parameters_.empty() ? at::kCPU : parameters_[0].device(); }

  /// Among the ranks that step these parameters. A flag is a float32 0 or 1 on device().
  at::Tensor on_any_rank(const at::Tensor& here) const;
  at::Tensor mean_loss(const at::Tensor& loss) const;
  bool is_first_rank() const;

  /// As rig::join(). In there, has_finished() says whether this rank is only following the others.
  void join(const std::function<void()>& loop, const std::function<void()>& step) const;
  bool has_finished() const;

 protected:
  /// Null if the parameters are in no replica and not sharded. It may have one rank.
  virtual std::shared_ptr<Team> team() const = 0;

  static void require_whole(at::TensorList parameters);

  Stepper& stepper_;
  std::vector<at::Tensor> parameters_;
};

}  // namespace torchrig::detail
