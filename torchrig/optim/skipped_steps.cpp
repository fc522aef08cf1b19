#include "torchrig/optim/skipped_steps.h"

#include <ATen/ATen.h>

namespace torchrig::detail {

void SkippedSteps::add(bool skipped) {
  in_a_row_ = skipped ? in_a_row_ + 1 : 0;
  most_in_a_row_ = std::max(most_in_a_row_, in_a_row_);
}

void SkippedSteps::open(const at::Tensor& flag) {
  settle(false);
  if (in_doubt_.size() == std::numeric_limits<Doubts>::digits) settle_oldest();
  in_doubt_.push_back({flag, LateCopy(flag)});
}

SkippedSteps::Doubts SkippedSteps::count(const at::Tensor& parameter) {
  void* const key = parameter.unsafeGetTensorImpl();
  Doubts doubts = 0;
  for (size_t i = 0; i + 1 < in_doubt_.size(); ++i) {
    if (in_doubt_[i].counted.contains(key)) doubts |= Doubts{1} << i;
  }
  in_doubt_.back().counted.insert(key);
  return doubts;
}

void SkippedSteps::correct(const at::Tensor& count, Doubts doubts) const {
  for (size_t i = 0; i < in_doubt_.size(); ++i) {
    if ((doubts >> i & 1U) != 0) count.sub_(in_doubt_[i].flag);
  }
}

void SkippedSteps::settle(bool wait) {
  while (!in_doubt_.empty() && (wait || in_doubt_.front().on_host.has_arrived())) settle_oldest();
}

void SkippedSteps::settle_oldest() {
  const Step& step = in_doubt_.front();
  const bool skipped = step.on_host.get().item<float>() != 0;
  if (skipped) std::ranges::for_each(step.counted, uncount_);
  add(skipped);
  in_doubt_.pop_front();
}

}  // namespace torchrig::detail
