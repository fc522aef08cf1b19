#pragma once

#include "torchrig/core/intercept.h"
#include "torchrig/pool/weights.h"

namespace torchrig::detail {

/// Where a call gets the weights that are still arriving: the pool in this process, or the one in a
/// server's front. Operators may come from several threads.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  /// Whether the model is larger than its room, so that regions give way to later ones.
  virtual bool streams() const = 0;
  /// Waits for the regions of one operator, which keep their places until let_go().
  virtual void hold(const std::vector<Region*>& regions) = 0;
  virtual void let_go(const std::vector<Region*>& regions) = 0;
  /// As look_up_in_source(), if the table has not arrived. Its copy then comes last.
  virtual at::Tensor look_up_early(Region& region, const at::Tensor& table,
                                   const at::Tensor& indices) = 0;
  virtual void note_write(Region& region) = 0;
};

/// One forward pass whose weights are still arriving: each operator waits for those among its
/// arguments.
class Pipeline : Interceptor, Immovable {
 public:
  [[nodiscard]] Pipeline(const Weights& weights, WeightSource& source)
      : weights_(weights), source_(source), scope_(*this) {}

 private:
  void intercept(OperatorCall& call) override;
  bool look_up_early(OperatorCall& call, Region& table);

  const Weights& weights_;
  WeightSource& source_;
  InterceptScope scope_;
};

}  // namespace torchrig::detail
