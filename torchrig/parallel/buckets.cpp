#include "torchrig/parallel/buckets.h"

#include <map>

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// From this size on, a gradient is worth a message of its own, and does not wait for others.
constexpr size_t kLoneGradientBytes = 4 << 20;

}  // namespace

Buckets::Buckets(std::vector<at::Tensor> parameters, std::array<Transport*, 2> channels, int ranks,
                 size_t bucket_bytes, bool compress)
    : parameters_(std::move(parameters)),
      channels_(channels),
      ranks_(at::scalar_tensor(ranks)),
      compress_(compress),
      bucket_of_(parameters_.size()) {
  // Backward reaches the parameters roughly in reverse. Buckets leave in the order of closing.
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
  copies_.assign(parameters_.size(), Copy());
  sent_ = 0;
}

void Buckets::ready(size_t parameter) {
  if (!parameters_[parameter].defined() || is_ready_[parameter]) return;
  is_ready_[parameter] = true;
  --buckets_[bucket_of_[parameter]].waiting;
  while (sent_ + 1 < buckets_.size() && buckets_[sent_].waiting == 0) send(buckets_[sent_++], {});
}

bool Buckets::carries_present_gradient(size_t parameter) const {
  if (!parameters_[parameter].defined()) return false;
  const Copy& copy = copies_[parameter];
  const at::Tensor& gradient = parameters_[parameter].grad();
  return !copy.values.defined() ||
         (copy.source.is(gradient) &&
          (!gradient.defined() || gradient._version() == copy.source_version));
}

void Buckets::send(Bucket& bucket, const at::Tensor& flags) {
  const at::TensorOptions options =
      flags.defined() ? flags.options() : parameters_[bucket.members[0]].options();
  const int64_t length = static_cast<int64_t>(bucket.bytes / options.dtype().itemsize());
  const at::Tensor flat = at::empty({length + (flags.defined() ? flags.numel() : 0)}, options);
  int64_t offset = 0;
  for (const size_t member : bucket.members) {
    const at::Tensor& source = parameters_[member].grad();
    const at::Tensor gradient = dense_gradient(parameters_[member]);
    // The mean stays in the bucket. It has that memory but is no view, which zero_grad() refuses.
    copies_[member] = {
        at::empty({0}, options).set_(flat.storage(), offset, gradient.sizes(), gradient.strides()),
        TensorIdentity(source), source.defined() ? source._version() : 0};
    at::div_out(copies_[member].values, gradient, ranks_);
    offset += gradient.numel();
  }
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
  std::vector<at::Tensor> means;
  means.reserve(copies_.size());
  for (const Copy& copy : copies_) means.push_back(copy.values);
  reset();
  return means;
}

void Buckets::abandon(Waiter& waiter) {
  for (size_t b = 0; b < sent_; ++b) buckets_[b].completion(waiter);
  reset();
}

}  // namespace torchrig::detail
