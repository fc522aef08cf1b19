#pragma once

#include <iterator>

#include "torchrig/core/error.h"
#include "torchrig/optim/optimizer.h"
#include "torchrig/parallel/ddp.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Adds the gradient of the mean of `loss_of(part)` over `parts` to the parameters, with one
/// forward and one backward pass a part, and one reduction over the ranks at the end. `loss_of`
/// runs under the optimizer's autocast, and its result is scaled. Returns that mean on this rank,
/// detached. `model` is from make_ddp(), or from fully_shard(), which reduces after each pass.
template <typename Impl, typename Parts, typename LossOf, template <typename> class Wrapper>
at::Tensor accumulate_gradients(const Wrapper<Impl>& model, Optimizer& optimizer,
                                const Parts& parts, const LossOf& loss_of) {
  const auto count = static_cast<int64_t>(std::size(parts));
  if (count == 0) throw Error("accumulate_gradients() was given no parts. Give it at least one.");
  int64_t done = 0;
  at::Tensor mean;
  for (const auto& part : parts) {
    const NoSync local = model.no_sync(++done < count);
    at::Tensor part_of_mean;
    {
      const Autocast scope = optimizer.autocast();
      part_of_mean = loss_of(part).div(count);
    }
    optimizer.scale_loss(part_of_mean).backward();
    mean = mean.defined() ? mean.add(part_of_mean.detach()) : part_of_mean.detach();
  }
  return mean;
}

}  // namespace torchrig
#pragma GCC visibility pop
