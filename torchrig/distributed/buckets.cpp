#include "torchrig/distributed/buckets.h"

#include <map>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// From this size on, a message of its own costs a gradient less than a copy.
constexpr size_t kLoneGradientBytes = 4 << 20;

}  // namespace

at::Tensor dense_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined() || gradient.is_sparse()) return at::zeros_like(parameter).detach();
  const bool fits = parameter.is_non_overlapping_and_dense()
                        ? same_dense_layout(gradient, parameter)
                        : gradient.is_contiguous();
  // A gradient with a graph of its own may be saved in that graph, so it must not be overwritten.
  if (fits && !gradient.requires_grad() && !gradient.is_conj() && !gradient.is_neg())
    return gradient;
  return at::empty_like(parameter).detach().copy_(gradient.detach());
}

at::Tensor writable_gradient(const at::Tensor& parameter) {
  at::Tensor gradient = dense_gradient(parameter);
  return gradient.is_same(parameter.grad()) && gradient.storage().use_count() > 1 ? gradient.clone()
                                                                                  : gradient;
}

Buckets::Buckets(std::vector<at::Tensor> parameters, std::array<Transport*, 2> channels, int ranks,
                 size_t bucket_bytes, bool compress)
    : parameters_(std::move(parameters)),
      channels_(channels),
      ranks_(at::scalar_tensor(ranks)),
      compress_(compress),
      bucket_of_(parameters_.size()) {
  // Backward reaches the parameters roughly in reverse. A bucket takes its turn when it closes.
  std::map<std::pair<bool, at::ScalarType>, Bucket> open;
  for (size_t i = parameters_.size(); i-- > 0;) {
    const at::Tensor& parameter = parameters_[i];
    if (!parameter.defined()) continue;
    Bucket lone;
    Bucket& bucket = parameter.nbytes() >= kLoneGradientBytes
                         ? lone
                         : open[{parameter.is_cpu(), parameter.scalar_type()}];
    bucket.members.push_back(i);
    bucket.bytes += parameter.nbytes();
    if (&bucket == &lone || bucket.bytes >= bucket_bytes)
      buckets_.push_back(std::exchange(bucket, {}));
  }
  // The last bucket also carries the flags, and so always waits for the end of backward.
  Bucket last = std::exchange(open[{true, at::kFloat}], {});
  for (auto& entry : open) {
    if (!entry.second.members.empty()) buckets_.push_back(std::move(entry.second));
  }
  buckets_.push_back(std::move(last));
  for (size_t b = 0; b < buckets_.size(); ++b) {
    for (const size_t member : buckets_[b].members) bucket_of_[member] = b;
  }
  reset();
}

void Buckets::reset() {
  for (Bucket& bucket : buckets_) {
    bucket.waiting = bucket.members.size();
    bucket.completion = nullptr;
  }
  is_ready_.assign(parameters_.size(), false);
  had_gradient_.assign(parameters_.size(), false);
  taken_.assign(parameters_.size(), {});
  sent_ = 0;
}

void Buckets::ready(size_t parameter) {
  if (!parameters_[parameter].defined() || is_ready_[parameter]) return;
  is_ready_[parameter] = true;
  --buckets_[bucket_of_[parameter]].waiting;
  while (sent_ + 1 < buckets_.size() && buckets_[sent_].waiting == 0) send(buckets_[sent_++], {});
}

// A gradient leaves its parameter while it travels. If backward adds another, as a tie or a nested
// backward can, that one lands in the parameter, and not in memory that is being sent.
void Buckets::send(Bucket& bucket, const at::Tensor& flags) {
  const at::TensorOptions options =
      flags.defined() ? flags.options() : parameters_[bucket.members[0]].options();
  const bool is_lone = bucket.members.size() == 1 && !flags.defined();
  const int64_t length = static_cast<int64_t>(bucket.bytes / options.dtype().itemsize());
  at::Tensor flat =
      is_lone ? at::Tensor() : at::empty({length + (flags.defined() ? flags.numel() : 0)}, options);
  int64_t offset = 0;
  for (const size_t member : bucket.members) {
    const at::Tensor& parameter = parameters_[member];
    const at::Tensor gradient = is_lone ? writable_gradient(parameter) : dense_gradient(parameter);
    had_gradient_[member] = parameter.grad().defined() && !parameter.grad().is_sparse();
    if (had_gradient_[member]) parameter.mutable_grad().reset();
    // The mean stays in the bucket. It shares that memory but is no view, which zero_grad()
    // refuses.
    taken_[member] = is_lone
                         ? gradient
                         : at::empty({0}, options)
                               .set_(flat.storage(), offset, gradient.sizes(), gradient.strides());
    at::div_out(taken_[member], gradient, ranks_);
    offset += gradient.numel();
  }
  if (is_lone) flat = flat_view(taken_[bucket.members[0]]);
  if (flags.defined()) flat.slice(0, length).copy_(flags);
  bucket.completion = [flat, flags, length,
                       sent = channels_[flat.is_cpu() ? 0 : 1]->start_sum(
                           as_real(flat), compress_)](Waiter& waiter) {
    sent(waiter);
    if (flags.defined()) flags.copy_(flat.slice(0, length));
  };
}

std::vector<at::Tensor> Buckets::finish(const at::Tensor& flags, Waiter& waiter) {
  for (; sent_ < buckets_.size(); ++sent_) {
    send(buckets_[sent_], sent_ + 1 == buckets_.size() ? flags : at::Tensor());
  }
  for (const Bucket& bucket : buckets_) bucket.completion(waiter);
  std::vector<at::Tensor> means = std::move(taken_);
  reset();
  return means;
}

void Buckets::abandon(Waiter& waiter) {
  for (size_t b = 0; b < sent_; ++b) buckets_[b].completion(waiter);
  reset();
}

}  // namespace torchrig::detail
