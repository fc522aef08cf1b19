#include "torchrig/comm/communicator.h"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torchrig/comm/collectives.h"
#include "torchrig/comm/differentiable.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

// Arguments are checked before a call starts, and with one rank too, so that a program fails in the
// same way alone. Each check returns the call that it has checked.
namespace torchrig {
namespace {

using detail::Team;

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

void require_equal_parts(const Team& team, const at::Tensor& tensor, const char* call) {
  require_dense(tensor, call);
  if (tensor.dim() == 0 || tensor.size(0) % team.size() != 0) {
    detail::fail(call, " cannot cut the shape ", tensor.sizes(), " into ", team.size(),
                 " equal parts along dimension 0. Pad the tensor.");
  }
}

void require_peer(const Team& team, const at::Tensor& tensor, int peer, const char* call) {
  require_dense(tensor, call);
  if (peer < 0 || peer >= team.size() || peer == team.rank()) {
    detail::fail(call, " on rank ", team.rank(), " names rank ", peer,
                 ". Name another rank, from 0 to ", team.size() - 1, '.');
  }
}

at::Tensor at_least_rows(const at::Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

auto checked_all_reduce(Team& team, const at::Tensor& tensor, Reduce op) {
  require_reducible(tensor, op);
  return [&team, tensor, op] {
    if (team.size() > 1) detail::all_reduce_any(team, tensor, op);
    return tensor;
  };
}

auto checked_broadcast(Team& team, const at::Tensor& tensor, int root) {
  require_dense(tensor, "broadcast");
  if (root < 0 || root >= team.size()) {
    detail::fail("The root of a broadcast is ", root, ", but ranks go from 0 to ", team.size() - 1,
                 '.');
  }
  return [&team, tensor, root] {
    if (team.size() > 1) detail::broadcast_any(team, tensor, root);
    return tensor;
  };
}

auto checked_reduce_scatter(Team& team, const at::Tensor& tensor, Reduce op) {
  require_reducible(tensor, op);
  require_equal_parts(team, tensor, "reduce_scatter");
  return [&team, own = tensor.detach(), op] {
    return team.size() == 1 ? own.clone() : detail::reduce_scatter_any(team, own, op);
  };
}

auto checked_all_gather(Team& team, const at::Tensor& tensor) {
  require_dense(tensor, "all_gather");
  return [&team, own = at_least_rows(tensor.detach())] {
    return team.size() == 1 ? own.clone() : detail::all_gather_any(team, own);
  };
}

auto checked_all_to_all(Team& team, const at::Tensor& tensor) {
  require_equal_parts(team, tensor, "all_to_all");
  return [&team, own = tensor.detach()] {
    return team.size() == 1 ? own.clone() : detail::all_to_all_any(team, own);
  };
}

}  // namespace

Pending::Pending(std::shared_future<at::Tensor> transfer, std::function<at::Tensor()> finish)
    : transfer_(std::move(transfer)), finish_(std::move(finish)) {}

Pending::Pending(Pending&& other) noexcept
    : transfer_(std::move(other.transfer_)), finish_(std::exchange(other.finish_, nullptr)) {}

Pending& Pending::operator=(Pending&& other) noexcept {
  Pending old(std::move(other));
  std::swap(transfer_, old.transfer_);
  std::swap(finish_, old.finish_);
  return *this;
}

Pending::~Pending() {
  if (!finish_ || std::uncaught_exceptions() > 0) return;
  try {
    finish_();
  } catch (const std::exception& error) {
    warn("A call that nobody waited for has failed. " + detail::reason(error));
  }
}

at::Tensor Pending::wait() {
  if (!transfer_.valid()) detail::fail("This Pending was moved from. Wait on the new one.");
  if (finish_) {
    std::packaged_task<at::Tensor()> outcome(std::exchange(finish_, nullptr));
    outcome();
    transfer_ = outcome.get_future().share();
  }
  return transfer_.get();
}

bool Pending::is_done() const {
  return !transfer_.valid() ||
         transfer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

int Communicator::rank() const {
  return team_->rank();
}

int Communicator::size() const {
  return team_->size();
}

const std::vector<int>& Communicator::world_ranks() const {
  return team_->world_ranks();
}

int Communicator::local_rank() const {
  return team_->job().local_rank;
}

at::Device Communicator::device() const {
  return team_->job().device;
}

std::string Communicator::transport() const {
  return size() == 1 ? "none" : team_->transport(device()).name();
}

Communicator Communicator::split(int64_t color) const {
  return Communicator(team_->split(color));
}

void Communicator::barrier() const {
  if (size() == 1) return;
  team_->run(detail::Call("barrier"), at::kCPU, false,
             [](detail::Transport& transport, detail::Waiter& waiter) { transport.agree(waiter); });
}

at::Tensor Communicator::all_reduce(const at::Tensor& tensor, Reduce op) const {
  return checked_all_reduce(*team_, tensor, op)();
}

at::Tensor Communicator::broadcast(const at::Tensor& tensor, int root) const {
  return checked_broadcast(*team_, tensor, root)();
}

at::Tensor Communicator::reduce_scatter(const at::Tensor& tensor, Reduce op) const {
  return checked_reduce_scatter(*team_, tensor, op)();
}

at::Tensor Communicator::all_gather(const at::Tensor& tensor) const {
  return checked_all_gather(*team_, tensor)();
}

at::Tensor Communicator::all_to_all(const at::Tensor& tensor) const {
  return checked_all_to_all(*team_, tensor)();
}

std::vector<at::Tensor> Communicator::gather(const at::Tensor& tensor) const {
  require_dense(tensor, "gather");
  if (size() == 1) return {tensor.detach().clone()};
  return detail::gather_any(*team_, "gather", tensor);
}

void Communicator::send(const at::Tensor& tensor, int to) const {
  start_send(tensor, to).wait();
}

at::Tensor Communicator::receive(const at::Tensor& tensor, int from) const {
  return start_receive(tensor, from).wait();
}

Pending Communicator::start(const at::Tensor& tensor,
                            std::function<at::Tensor()> collective) const {
  if (tensor.is_cpu() || !team_->serves(tensor.device())) {
    auto result = team_->start(std::move(collective));
    return {result, [team = team_, result] { return result.get(); }};
  }
  // On a stream of its own, it does not hold up what the caller queues before wait().
  const c10::Stream side = team_->side_stream();
  const auto done = std::make_shared<detail::Event>();
  auto result =
      team_->start([tensor, side, done, collective = std::move(collective),
                    ready = detail::record_event(detail::current_stream(tensor.device()))] {
        const c10::StreamGuard on_side(side);
        detail::take_over(ready, tensor);
        at::Tensor outcome = collective();
        *done = detail::record_event(side);
        return outcome;
      });
  return {result, [team = team_, result, done] {
            const at::Tensor& outcome = result.get();
            detail::take_over(*done, outcome);
            return outcome;
          }};
}

Pending Communicator::start_all_reduce(const at::Tensor& tensor, Reduce op) const {
  return start(tensor, checked_all_reduce(*team_, tensor, op));
}

Pending Communicator::start_broadcast(const at::Tensor& tensor, int root) const {
  return start(tensor, checked_broadcast(*team_, tensor, root));
}

Pending Communicator::start_reduce_scatter(const at::Tensor& tensor, Reduce op) const {
  return start(tensor, checked_reduce_scatter(*team_, tensor, op));
}

Pending Communicator::start_all_gather(const at::Tensor& tensor) const {
  return start(tensor, checked_all_gather(*team_, tensor));
}

Pending Communicator::start_all_to_all(const at::Tensor& tensor) const {
  return start(tensor, checked_all_to_all(*team_, tensor));
}

Pending Communicator::start_send(const at::Tensor& tensor, int to) const {
  require_peer(*team_, tensor, to, "send");
  auto message = team_->messenger().send(tensor, to);
  return {message, [team = team_, message, tensor, to] {
            team->watch().wait_for_peer(message, detail::Call("send", tensor), to);
            return tensor;
          }};
}

Pending Communicator::start_receive(const at::Tensor& tensor, int from) const {
  require_peer(*team_, tensor, from, "receive");
  auto message = team_->messenger().receive(from);
  return {message, [team = team_, message, tensor, from] {
            team->watch().wait_for_peer(message, detail::Call("receive", tensor), from);
            const at::Tensor& sent = message.get();
            if (sent.sizes() != tensor.sizes() || sent.dtype() != tensor.dtype()) {
              detail::fail("Rank ", team->world_ranks()[from], " sent ",
                           detail::dtype_name(sent.scalar_type()), sent.sizes(),
                           ", but receive() was given ", detail::dtype_name(tensor.scalar_type()),
                           tensor.sizes(), ". Give it a tensor of the sender's dtype and shape.");
            }
            const c10::InferenceMode mode(tensor.is_inference());
            tensor.detach().copy_(sent);
            return tensor;
          }};
}

at::Tensor Communicator::sum(const at::Tensor& tensor) const {
  require_reducible(tensor, Reduce::Sum);
  return size() == 1 ? tensor.clone() : detail::differentiable_sum(*team_, tensor);
}

at::Tensor Communicator::mean(const at::Tensor& tensor) const {
  require_reducible(tensor, Reduce::Mean);
  return sum(tensor / size());
}

at::Tensor Communicator::concatenate(const at::Tensor& tensor, int64_t dim) const {
  require_dense(tensor, "concatenate");
  const at::Tensor rows = at_least_rows(tensor);
  return size() == 1 ? rows.clone() : detail::differentiable_concatenate(*team_, rows, dim);
}

c10::intrusive_ptr<c10d::ProcessGroup> Communicator::process_group() const {
  return team_->process_group();
}

}  // namespace torchrig
