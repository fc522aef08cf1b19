#include "torchrig/distributed/backends/c10d_transport.h"

#include <csignal>

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/distributed/rendezvous.h"

namespace torchrig::detail {
namespace {

constexpr std::chrono::milliseconds kTick{200};
constexpr size_t kBatchBytes = 4 << 20;

// Splits a list into runs of one dtype that are worth a message each.
std::vector<at::TensorList> batches_of(at::TensorList tensors) {
  std::vector<at::TensorList> batches;
  for (size_t begin = 0, end = 0; begin < tensors.size(); begin = end) {
    size_t bytes = tensors[end++].nbytes();
    while (end < tensors.size() && tensors[end].dtype() == tensors[begin].dtype() &&
           (bytes += tensors[end].nbytes()) <= kBatchBytes) {
      ++end;
    }
    batches.push_back(tensors.slice(begin, end - begin));
  }
  return batches;
}

// Calls `exchange` on each batch as one flat tensor, and keeps what it leaves there.
void for_each_flat_batch(at::TensorList tensors,
                         const std::function<void(const at::Tensor&)>& exchange) {
  for (const at::TensorList batch : batches_of(tensors)) {
    std::vector<at::Tensor> parts;
    std::vector<int64_t> sizes;
    for (const at::Tensor& tensor : batch) {
      parts.push_back(flat_view(tensor.variable_data()));
      sizes.push_back(tensor.numel());
    }
    const at::Tensor flat = parts.size() == 1 ? parts[0] : at::cat(parts);
    if (flat.numel() == 0) continue;
    exchange(flat);
    if (parts.size() > 1) at::_foreach_copy_(parts, flat.split_with_sizes(sizes));
  }
}

at::ScalarType wire_type(const at::Tensor& tensor, bool compress) {
  return compress && tensor.scalar_type() == at::kFloat ? at::kBFloat16 : tensor.scalar_type();
}

int64_t row_length(at::TensorList batch, int ranks) {
  int64_t length = 0;
  for (const at::Tensor& tensor : batch) length += Share::stride(tensor.numel(), ranks);
  return length;
}

// Pairs one rank's share of each tensor with its place in a row that holds them all.
void for_each_share(
    at::TensorList batch, int rank, int ranks, const at::Tensor& row,
    const std::function<void(const at::Tensor& share, const at::Tensor& place)>& visit) {
  int64_t offset = 0;
  for (const at::Tensor& tensor : batch) {
    const Share share = Share::of(tensor.numel(), rank, ranks);
    visit(flat_view(tensor).slice(0, share.begin, share.end), row.narrow(0, offset, share.size()));
    offset += Share::stride(tensor.numel(), ranks);
  }
}

}  // namespace

C10dTransport::C10dTransport(GroupSpec spec, at::DeviceType device, Waiter& waiter)
    : spec_(std::move(spec)), device_(device) {
  GroupSpec own = next_spec();
  if (device != at::kCPU) {
    backend_ = make_nccl(own);
    return;
  }
  // Gloo's own time-out names no rank, so ours comes first.
  own.timeout += std::chrono::seconds(10);
  auto made = start_abandonable([own] {
    // Gloo's write to a rank that has died raises SIGPIPE, which would end this rank without a
    // word. Its threads inherit this mask, and the program's own threads keep theirs.
    sigset_t broken_pipe;
    ::sigemptyset(&broken_pipe);
    ::sigaddset(&broken_pipe, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    return make_gloo(own);
  });
  while (made.wait_for(kTick) != std::future_status::ready) waiter.still_waiting();
  try {
    backend_ = made.get();
  } catch (const std::exception& error) {
    waiter.give_up(
        concat("Gloo could not connect the ranks: ", reason(error),
               "\nIf it chose the wrong network, name an interface in GLOO_SOCKET_IFNAME."));
  }
}

C10dTransport::~C10dTransport() {
  // Gloo's destructor would wait for ranks that are not coming, so it is left to the exit.
  if (unfinished_ > 0) static_cast<void>(backend_.release());
}

GroupSpec C10dTransport::next_spec() {
  GroupSpec spec = spec_;
  spec.store = c10::make_intrusive<c10d::PrefixStore>(concat("group", children_++), spec_.store);
  return spec;
}

std::string C10dTransport::name() const {
  return device_ == at::kCPU ? "Gloo" : "NCCL";
}

void C10dTransport::wait(const WorkPtr& work, Waiter& waiter) const {
  while (true) {
    const bool was_completed = device_ != at::kCPU || work->isCompleted();
    try {
      work->wait(was_completed ? kNoTimeout : kTick);
      --unfinished_;
      return;
    } catch (const std::exception& error) {
      if (was_completed) waiter.connection_lost(reason(error));
    }
    if (!work->isCompleted()) waiter.still_waiting();
  }
}

C10dTransport::WorkPtr C10dTransport::start_all_reduce(const at::Tensor& tensor, Reduce op) {
  c10d::AllreduceOptions options;
  if (op == Reduce::Min) options.reduceOp = c10d::ReduceOp::MIN;
  if (op == Reduce::Max) options.reduceOp = c10d::ReduceOp::MAX;
  // Dividing first keeps a half-precision sum in range.
  if (op == Reduce::Mean) tensor.div_(spec_.size);
  std::vector<at::Tensor> list{tensor};
  ++unfinished_;
  return backend_->allreduce(list, options);
}

void C10dTransport::all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) {
  for_each_flat_batch(tensors,
                      [&](const at::Tensor& flat) { wait(start_all_reduce(flat, op), waiter); });
}

Transport::Completion C10dTransport::start_sum(const at::Tensor& tensor, bool compress) {
  const at::Tensor flat = flat_view(tensor);
  const at::Tensor wire = flat.to(wire_type(flat, compress));
  return [this, flat, wire, work = start_all_reduce(wire, Reduce::Sum)](Waiter& waiter) {
    wait(work, waiter);
    if (!wire.is_same(flat)) flat.copy_(wire);
  };
}

void C10dTransport::broadcast(at::TensorList tensors, int root, Waiter& waiter) {
  c10d::BroadcastOptions options;
  options.rootRank = root;
  std::vector<at::Tensor> bytes;
  for (const at::Tensor& tensor : tensors) bytes.push_back(flat_view(tensor).view(at::kByte));
  for_each_flat_batch(bytes, [&](const at::Tensor& flat) {
    std::vector<at::Tensor> list{flat};
    ++unfinished_;
    wait(backend_->broadcast(list, options), waiter);
  });
}

void C10dTransport::all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) {
  if (own.numel() == 0) return;
  std::vector<at::Tensor> inputs{flat_view(own).view(at::kByte)};
  std::vector<std::vector<at::Tensor>> outputs{flat_view(all).view(at::kByte).chunk(spec_.size)};
  ++unfinished_;
  wait(backend_->allgather(outputs, inputs), waiter);
}

void C10dTransport::reduce_shares(at::TensorList batch, bool compress, Waiter& waiter) {
  at::Tensor sent = at::zeros({spec_.size, row_length(batch, spec_.size)},
                              batch[0].options().dtype(wire_type(batch[0], compress)));
  if (sent.numel() == 0) return;
  for (int rank = 0; rank < spec_.size; ++rank) {
    for_each_share(batch, rank, spec_.size, sent[rank],
                   [](auto& share, auto& place) { place.copy_(share); });
  }
  at::Tensor received = at::empty_like(sent);
  std::vector<int64_t> even;
  ++unfinished_;
  wait(backend_->alltoall_base(received, sent, even, even), waiter);
  for_each_share(batch, spec_.rank, spec_.size, received.mean(0, false, batch[0].scalar_type()),
                 [](auto& share, auto& place) { share.copy_(place); });
}

void C10dTransport::gather_shares(at::TensorList batch, Waiter& waiter) {
  const at::Tensor own = at::zeros({row_length(batch, spec_.size)}, batch[0].options());
  for_each_share(batch, spec_.rank, spec_.size, own,
                 [](auto& share, auto& place) { place.copy_(share); });
  const at::Tensor all = at::empty({spec_.size, own.numel()}, own.options());
  all_gather(own, all, waiter);
  for (int rank = 0; rank < spec_.size; ++rank) {
    if (rank == spec_.rank) continue;
    for_each_share(batch, rank, spec_.size, all[rank],
                   [](auto& share, auto& place) { share.copy_(place); });
  }
}

void C10dTransport::exchange_shares(at::TensorList reduced, at::TensorList gathered, bool compress,
                                    const ShareVisitor& visit, Waiter& waiter) {
  for (const at::TensorList batch : batches_of(reduced)) reduce_shares(batch, compress, waiter);
  if (visit) {
    std::vector<std::pair<size_t, Share>> shares;
    for (const at::Tensor& tensor : reduced.empty() ? gathered : reduced) {
      shares.emplace_back(shares.size(), Share::of(tensor.numel(), spec_.rank, spec_.size));
    }
    visit(shares);
  }
  for (const at::TensorList batch : batches_of(gathered)) gather_shares(batch, waiter);
}

// Gloo ends the process when sizes differ, so a message of a fixed size goes first.
void C10dTransport::agree(Waiter& waiter) {
  const auto signature = static_cast<int64_t>(waiter.call().signature >> 1U);
  const at::Tensor extremes = at::tensor({signature, -signature});
  all_reduce(extremes, Reduce::Max, waiter);
  if (extremes.data_ptr<int64_t>()[0] == -extremes.data_ptr<int64_t>()[1]) return;
  Call own = waiter.call();
  std::vector<Call> calls(spec_.size);
  all_gather(at::from_blob(&own, {sizeof own}, at::kByte),
             at::from_blob(calls.data(), {spec_.size, sizeof own}, at::kByte), waiter);
  for (int rank = 1; rank < spec_.size; ++rank) {
    if (calls[rank].signature == calls[0].signature) continue;
    waiter.give_up(describe_mismatch(0, calls[0].describe(), rank, calls[rank].describe()));
  }
}

std::unique_ptr<Transport> C10dTransport::open_channel(Waiter& waiter) {
  return std::make_unique<C10dTransport>(next_spec(), device_, waiter);
}

}  // namespace torchrig::detail
