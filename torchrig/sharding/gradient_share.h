#pragma once

#include <vector>

#include "torchrig/core/share.h"

// Note [Gradient shares]
// Backward adds to p.grad() as always. As soon as that is whole it is taken away, as this rank's
// term, and the mean of all ranks' terms is added to the share of the gradient. p.grad() then holds
// a blank, which has no memory. So code that reads it fails with the cure, and does not find that
// there is nothing to do. And if the blank has gone, a zero_grad() of any kind has cleared it.
namespace torchrig::detail {

/// The gradient of one weight. See Note [Gradient shares]. Its team's TransferScheduler guards it.
class GradientShare {
 public:
  /// Where a reduction leaves its result.
  struct Target {
    at::Tensor values;
    bool is_first;
  };

  GradientShare(std::vector<at::Tensor> handles, const Share& weight);

  /// Before and after backward adds to a handle's gradient.
  void open();
  void take_from(const at::Tensor& handle);
  /// Outside backward, takes what was left in p.grad(), by a program or by an exception.
  void close(bool backward_threw);

  bool has_term() const { return term_.defined(); }
  /// Flat, and zeros if it has none.
  at::Tensor release_term();
  /// Before the first target(), says where the share is to be.
  void place_at(at::Tensor memory) { values_ = std::move(memory); }
  /// The caller sets it, or adds to it.
  Target target();

  /// Undefined if the weight has no gradient.
  at::Tensor values() const { return has_values_ ? values_ : at::Tensor(); }
  /// While no reduction is under way.
  void clear(bool set_to_none);

 private:
  bool is_blank(const at::Tensor& gradient) const;
  void notice_clearing();
  void show_blank();

  std::vector<at::Tensor> handles_;
  at::Tensor blank_;
  int64_t numel_;
  /// Its memory stays from step to step.
  at::Tensor values_;
  bool has_values_ = false;
  at::Tensor term_;
  bool is_open_ = false;
};

}  // namespace torchrig::detail
