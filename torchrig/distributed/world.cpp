#include "torchrig/distributed/world.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/distributed/collectives.h"

namespace torchrig {
namespace {

// Checked in a world of one too, so that a program fails the same way alone.
void require_dense(const at::Tensor& tensor, const char* call) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    detail::fail(call, " needs a dense tensor, but this one is undefined or sparse.");
  }
}

void require_reducible(const at::Tensor& tensor, Reduce op) {
  require_dense(tensor, "A reduction");
  if (op == Reduce::Mean && !tensor.is_floating_point() && !tensor.is_complex()) {
    detail::fail("A mean cannot be ", detail::dtype_name(tensor.scalar_type()),
                 ". Convert the tensor to floating point, or take the sum.");
  }
  if (tensor.is_complex() && (op == Reduce::Min || op == Reduce::Max)) {
    detail::fail("Complex numbers have no minimum or maximum. Reduce their absolute values.");
  }
}

}  // namespace

World::World(const WorldOptions& options) : job_(detail::Job::join(options)) {}

int World::rank() const {
  return job_->rank();
}

int World::size() const {
  return job_->size();
}

int World::local_rank() const {
  return job_->local_rank();
}

at::Device World::device() const {
  return job_->device();
}

std::string World::transport() const {
  return job_->transport_name();
}

void World::barrier() const {
  if (size() == 1) return;
  job_->run(detail::Call("barrier"), at::kCPU, false,
            [](detail::Transport& transport, detail::Waiter& waiter) { transport.agree(waiter); });
}

at::Tensor World::all_reduce(const at::Tensor& tensor, Reduce op) const {
  require_reducible(tensor, op);
  if (size() > 1) detail::all_reduce_any(*job_, tensor, op);
  return tensor;
}

at::Tensor World::broadcast(const at::Tensor& tensor, int root) const {
  require_dense(tensor, "broadcast");
  if (root < 0 || root >= size()) {
    detail::fail("The root of a broadcast is ", root, ", but ranks go from 0 to ", size() - 1, '.');
  }
  if (size() > 1) detail::broadcast_any(*job_, tensor, root);
  return tensor;
}

std::vector<at::Tensor> World::gather(const at::Tensor& tensor) const {
  require_dense(tensor, "gather");
  if (size() == 1) return {tensor.detach().clone()};
  return detail::gather_any(*job_, "gather", tensor);
}

at::Tensor World::sum(const at::Tensor& tensor) const {
  require_reducible(tensor, Reduce::Sum);
  return size() == 1 ? tensor.clone() : detail::differentiable_sum(job_, tensor);
}

at::Tensor World::mean(const at::Tensor& tensor) const {
  require_reducible(tensor, Reduce::Mean);
  return sum(tensor / size());
}

at::Tensor World::concatenate(const at::Tensor& tensor, int64_t dim) const {
  require_dense(tensor, "concatenate");
  const at::Tensor rows = tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
  return size() == 1 ? rows.clone() : detail::differentiable_concatenate(job_, rows, dim);
}

c10::intrusive_ptr<c10d::ProcessGroup> World::process_group() const {
  return job_->process_group();
}

}  // namespace torchrig
