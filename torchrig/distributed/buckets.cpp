#include "torchrig/distributed/buckets.h"

#include <map>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// From this size on, a message of its own costs a gradient less than two copies.
constexpr size_t kLoneGradientBytes = 2 << 20;

}  // namespace

at::Tensor dense_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined() || gradient.is_sparse()) return at::zeros_like(parameter).detach();
  const bool fits = parameter.is_non_overlapping_and_dense() ? same_dense_layout(gradient, parameter)
                                                            : gradient.is_contiguous();
  // A gradient with a graph of its own may be saved in that graph, so it must not be overwritten.
  if (fits && !gradient.requires_grad() && !gradient.is_conj() && !gradient.is_neg()) return gradient;
  return at::empty_like(parameter).detach().copy_(gradient.detach());
}

Buckets::Buckets(std::vector<at::Tensor> parameters, std::array<Transport*, 2> channels,
                 size_t bucket_bytes, bool compress)
    : parameters_(std::move(parameters)), channels_(channels), compress_(compress), bucket_of_(parameters_.size()) {
  // Backward reaches the parameters roughly in reverse. A bucket takes its turn when it closes.
  std::map<std::pair<bool, at::ScalarType>, Bucket> open;
  for (size_t i = parameters_.size(); i-- > 0;) {
    const at::Tensor& parameter = parameters_[i];
    if (!parameter.defined()) continue;
    Bucket lone;
    Bucket& bucket = parameter.nbytes() >= kLoneGradientBytes ? lone : open[{parameter.is_cpu(), parameter.scalar_type()}];
    bucket.members.push_back(i);
    bucket.bytes += parameter.nbytes();
    if (&bucket == &lone || bucket.bytes >= bucket_bytes) buckets_.push_back(std::exchange(bucket, {}));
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
  std::vector<at::Tensor> parts;
  for (const size_t member : bucket.members) {
    const at::Tensor& parameter = parameters_[member];
    const at::Tensor gradient = dense_gradient(parameter);
    had_gradient_[member] = parameter.grad().defined() && !parameter.grad().is_sparse();
    if (had_gradient_[member]) parameter.mutable_grad().reset();
    taken_[member] = gradient;
    parts.push_back(flat_view(as_real(gradient)));
  }
  if (flags.defined()) parts.push_back(flags);
  if (parts.size() > 1 && !bucket.flat.defined()) {
    bucket.flat = at::cat(parts);
  } else if (parts.size() > 1) {
    at::cat_out(bucket.flat, parts);
  }
  const at::Tensor& wire = bucket.flat.defined() ? bucket.flat : parts[0];
  bucket.completion = [parts, flat = bucket.flat,
                       sent = channels_[wire.is_cpu() ? 0 : 1]->start_mean(wire, compress_)](Waiter& waiter) {
    sent(waiter);
    if (!flat.defined()) return;
    std::vector<int64_t> sizes;
    sizes.reserve(parts.size());
    for (const at::Tensor& part : parts) sizes.push_back(part.numel());
    at::_foreach_copy_(parts, flat.split_with_sizes(sizes));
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
