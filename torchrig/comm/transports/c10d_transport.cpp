#include "torchrig/comm/transports/c10d_transport.h"

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "torchrig/comm/transports/reduce_kernel.h"
#include "torchrig/comm/transports/running_work.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/threads.h"

namespace torchrig::detail {
namespace {

constexpr std::chrono::milliseconds kTick{200};
constexpr size_t kLeastShardBytesInPlace = 512 << 10;
// Each shift also sends an empty message to every other rank.
constexpr int kMostRanksInPlace = 16;
// Of one shard, in a reduction. This bounds the memory for the terms that arrive.
constexpr int64_t kMostElementsInShift = 1 << 20;

// Splits a list into runs of one dtype that are worth a message each.
std::vector<at::TensorList> batches_of(at::TensorList tensors, size_t most_bytes) {
  std::vector<at::TensorList> batches;
  for (size_t begin = 0, end = 0; begin < tensors.size(); begin = end) {
    size_t bytes = tensors[end++].nbytes();
    while (end < tensors.size() && tensors[end].dtype() == tensors[begin].dtype() &&
           (bytes += tensors[end].nbytes()) <= most_bytes) {
      ++end;
    }
    batches.push_back(tensors.slice(begin, end - begin));
  }
  return batches;
}

// Calls `exchange` on each batch as one flat tensor, and keeps what it leaves there.
void for_each_flat_batch(at::TensorList tensors, size_t most_bytes,
                         const std::function<void(const at::Tensor&)>& exchange) {
  for (const at::TensorList batch : batches_of(tensors, most_bytes)) {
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

at::Tensor combine_rows(const at::Tensor& rows, Reduce op, at::ScalarType dtype) {
  if (op == Reduce::Min) return rows.amin(0);
  if (op == Reduce::Max) return rows.amax(0);
  return op == Reduce::Mean ? rows.mean(0, false, dtype) : rows.sum(0, false, dtype);
}

int64_t row_length(at::TensorList batch, int ranks) {
  int64_t length = 0;
  for (const at::Tensor& tensor : batch) length += shard_stride(tensor.numel(), ranks);
  return length;
}

at::Tensor shard_in(const at::Tensor& flat, int rank, int ranks) {
  const Range shard = shard_of(flat.numel(), rank, ranks);
  return flat.slice(0, shard.begin, shard.end);
}

// Shards, and their places in rows. A device copies a whole list in a few kernels.
struct RowCopies {
  // Adds one rank's shard of each tensor, and its place in a row that holds them all.
  void add(at::TensorList batch, int rank, int ranks, const at::Tensor& row) {
    int64_t offset = 0;
    for (const at::Tensor& tensor : batch) {
      if (const Range shard = shard_of(tensor.numel(), rank, ranks); shard.size() > 0) {
        shards.push_back(flat_view(tensor).slice(0, shard.begin, shard.end));
        places.push_back(row.narrow(0, offset, shard.size()));
      }
      offset += shard_stride(tensor.numel(), ranks);
    }
  }
  void to_rows() const {
    if (!shards.empty()) at::_foreach_copy_(places, shards);
  }
  void from_rows() const {
    if (!shards.empty()) at::_foreach_copy_(shards, places);
  }

  std::vector<at::Tensor> shards;
  std::vector<at::Tensor> places;
};

}  // namespace

C10dTransport::C10dTransport(BackendSpec spec, Waiter& waiter) : spec_(std::move(spec)) {
  connect(make_gloo, "Gloo could not connect the ranks: ",
          "If it chose the wrong network, name an interface in GLOO_SOCKET_IFNAME.", waiter);
}

void C10dTransport::connect(std::function<BackendPtr(const BackendSpec&)> make,
                            const char* what_failed, const char* cure, Waiter& waiter) {
  BackendSpec own = next_spec();
  // A backend's own time-out names no rank, so ours comes first.
  own.timeout += std::chrono::seconds(10);
  auto made = start_abandonable([own, make = std::move(make)] {
    block_broken_pipe_signal();
    return make(own);
  });
  while (made.wait_for(kTick) != std::future_status::ready) waiter.still_waiting();
  try {
    backend_ = made.get();
  } catch (const std::exception& error) {
    waiter.give_up(concat(what_failed, reason(error), '\n', cure));
  }
}

C10dTransport::~C10dTransport() {
  // Gloo's destructor would wait for ranks that are not coming, so it is left to the exit. See Note
  // [Work at exit].
  if (unfinished_ > 0) static_cast<void>(backend_.release());
}

BackendSpec C10dTransport::next_spec() {
  BackendSpec spec = spec_;
  spec.store = c10::make_intrusive<c10d::PrefixStore>(concat("backend", children_++), spec_.store);
  return spec;
}

std::string C10dTransport::name() const {
  return "Gloo";
}

C10dTransport::WorkPtr C10dTransport::started(WorkPtr work) {
  ++unfinished_;
  note_running(work);
  return work;
}

void C10dTransport::wait(const WorkPtr& work, Waiter& waiter) {
  while (true) {
    const bool was_completed = work->isCompleted();
    try {
      work->wait(was_completed ? kNoTimeout : kTick);
      --unfinished_;
      note_ended(work);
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
  return started(backend_->allreduce(list, options));
}

void C10dTransport::all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) {
  for_each_flat_batch(tensors, batch_bytes(), [&](const at::Tensor& flat) {
    if (!flat.is_floating_point() || (op != Reduce::Min && op != Reduce::Max)) {
      wait(start_all_reduce(flat, op), waiter);
      return;
    }
    // The backends keep or drop a NaN by its place in a comparison, so a mark travels with it.
    const at::Tensor marks = flat.isnan().to(flat.scalar_type());
    const at::Tensor both = at::stack({flat, op == Reduce::Max ? marks : marks.neg()});
    wait(start_all_reduce(both, op), waiter);
    flat.copy_(both[0]).masked_fill_(both[1].ne(0), std::numeric_limits<double>::quiet_NaN());
  });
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
  for_each_flat_batch(bytes, batch_bytes(), [&](const at::Tensor& flat) {
    std::vector<at::Tensor> list{flat};
    wait(started(backend_->broadcast(list, options)), waiter);
  });
}

void C10dTransport::all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) {
  if (own.numel() == 0) return;
  std::vector<at::Tensor> inputs{flat_view(own).view(at::kByte)};
  std::vector<std::vector<at::Tensor>> outputs{flat_view(all).view(at::kByte).chunk(spec_.size)};
  wait(started(backend_->allgather(outputs, inputs)), waiter);
}

void C10dTransport::all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) {
  if (sent.numel() == 0) return;
  at::Tensor from = flat_view(sent).view(at::kByte);
  at::Tensor to = flat_view(received).view(at::kByte);
  std::vector<int64_t> even;
  wait(started(backend_->alltoall_base(to, from, even, even)), waiter);
}

// Gloo's own reduce-scatter is an all-reduce, at twice the traffic. So each term goes straight to
// the shard's owner, who combines them in the order of the ranks.
at::Tensor C10dTransport::reduce_rows(at::Tensor sent, const Terms& terms, Reduce op,
                                      at::ScalarType dtype, Waiter& waiter) {
  Terms rows = terms;
  at::Tensor received = at::empty({c10::sum_integers(rows.from), sent.size(1)}, sent.options());
  wait(started(backend_->alltoall_base(received, sent, rows.from, rows.to)), waiter);
  return combine_rows(received, op, dtype);
}

void C10dTransport::reduce_batch(at::TensorList batch, Reduction how, const HasTerm& has_term,
                                 Waiter& waiter) {
  const int64_t length = row_length(batch, spec_.size);
  if (length == 0) return;
  Terms terms;
  for (int rank = 0; rank < spec_.size; ++rank) {
    terms.to.push_back(has_term(spec_.rank, rank) ? 1 : 0);
    terms.from.push_back(has_term(rank, spec_.rank) ? 1 : 0);
  }
  const auto options = batch[0].options().dtype(wire_type(batch[0], how.compress));
  const at::Tensor sent = at::zeros({c10::sum_integers(terms.to), length}, options);
  RowCopies out;
  for (int rank = 0, row = 0; rank < spec_.size; ++rank) {
    if (terms.to[rank] != 0) out.add(batch, rank, spec_.size, sent[row++]);
  }
  out.to_rows();
  RowCopies in;
  in.add(batch, spec_.rank, spec_.size,
         reduce_rows(sent, terms, how.op, batch[0].scalar_type(), waiter));
  in.from_rows();
}

bool C10dTransport::goes_in_place(const at::Tensor& tensor) const {
  return spec_.size <= kMostRanksInPlace && tensor.is_floating_point() &&
         tensor.element_size() > 1 && tensor.nbytes() >= spec_.size * kLeastShardBytesInPlace;
}

C10dTransport::WorkPtr C10dTransport::start_shift(int shift, at::Tensor sent, at::Tensor received) {
  sent = sent.view(at::kByte);
  received = received.view(at::kByte);
  std::vector<int64_t> to(spec_.size);
  std::vector<int64_t> from(spec_.size);
  to[(spec_.rank + shift) % spec_.size] = sent.numel();
  from[(spec_.rank + spec_.size - shift) % spec_.size] = received.numel();
  return started(backend_->alltoall_base(received, sent, from, to));
}

void C10dTransport::reduce_in_place(const at::Tensor& flat, Range part, Reduce op,
                                    const HasTerm& has_term, Waiter& waiter) {
  const int ranks = spec_.size;
  const auto part_for = [&](int rank) {
    return shard_in(flat, rank, ranks).slice(0, part.begin, part.end);
  };
  const at::Tensor result = part_for(spec_.rank);
  const at::Tensor nothing = at::empty({0}, flat.options());
  std::vector<at::Tensor> terms(ranks, result);
  std::vector<WorkPtr> shifts;
  for (int shift = 1; shift < ranks; ++shift) {
    const int to = (spec_.rank + shift) % ranks;
    const int from = (spec_.rank + ranks - shift) % ranks;
    terms[from] = has_term(from, spec_.rank) ? at::empty_like(result) : nothing;
    shifts.push_back(
        start_shift(shift, has_term(spec_.rank, to) ? part_for(to) : nothing, terms[from]));
  }
  for (const WorkPtr& shift : shifts) wait(shift, waiter);
  if (result.numel() == 0) return;
  std::vector<const std::byte*> inputs;
  for (const at::Tensor& term : terms) {
    if (term.numel() > 0) inputs.push_back(bytes_of(term).data());
  }
  reduce_elements(bytes_of(result).data(), inputs, result.numel(), flat.scalar_type(), op);
}

void C10dTransport::gather_in_place(const at::Tensor& flat, Waiter& waiter) {
  const int ranks = spec_.size;
  std::vector<WorkPtr> shifts;
  for (int shift = 1; shift < ranks; ++shift) {
    shifts.push_back(start_shift(shift, shard_in(flat, spec_.rank, ranks),
                                 shard_in(flat, (spec_.rank + ranks - shift) % ranks, ranks)));
  }
  for (const WorkPtr& shift : shifts) wait(shift, waiter);
}

void C10dTransport::gather_batch(at::TensorList batch, Waiter& waiter) {
  const at::Tensor own = at::zeros({row_length(batch, spec_.size)}, batch[0].options());
  RowCopies out;
  out.add(batch, spec_.rank, spec_.size, own);
  out.to_rows();
  const at::Tensor all = at::empty({spec_.size, own.numel()}, own.options());
  all_gather(own, all, waiter);
  RowCopies in;
  for (int rank = 0; rank < spec_.size; ++rank) {
    if (rank != spec_.rank) in.add(batch, rank, spec_.size, all[rank]);
  }
  in.from_rows();
}

void C10dTransport::show_own_shards(at::TensorList tensors, const ChunkVisitor& visit) const {
  if (!visit) return;
  std::vector<Chunk> shards;
  for (const at::Tensor& tensor : tensors)
    shards.emplace_back(shards.size(), shard_of(tensor.numel(), spec_.rank, spec_.size));
  visit(shards);
}

void C10dTransport::reduce_terms(at::TensorList tensors, Reduction how, const HasTerm& has_term,
                                 const ChunkVisitor& visit, Waiter& waiter) {
  std::vector<at::Tensor> rest;
  std::vector<Chunk> shards;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Range own = shard_of(tensors[i].numel(), spec_.rank, spec_.size);
    if (how.compress || !goes_in_place(tensors[i])) {
      rest.push_back(tensors[i]);
      shards.emplace_back(i, own);
      continue;
    }
    const int64_t stride = shard_stride(tensors[i].numel(), spec_.size);
    for (int64_t first = 0; first < stride; first += kMostElementsInShift) {
      const Range part{first, first + kMostElementsInShift};
      reduce_in_place(flat_view(tensors[i]), part, how.op, has_term, waiter);
      if (visit && part.begin < own.size())
        visit({{i, {own.begin + part.begin, std::min(own.end, own.begin + part.end)}}});
    }
  }
  for (const at::TensorList batch : batches_of(rest, batch_bytes()))
    reduce_batch(batch, how, has_term, waiter);
  if (visit) visit(shards);
}

void C10dTransport::reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                                   Waiter& waiter) {
  reduce_terms(tensors, how, [](int /*from*/, int /*to*/) { return true; }, visit, waiter);
}

void C10dTransport::all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                                      Waiter& waiter) {
  show_own_shards(tensors, visit);
  std::vector<at::Tensor> rest;
  for (const at::Tensor& tensor : tensors)
    goes_in_place(tensor) ? gather_in_place(flat_view(tensor), waiter) : rest.push_back(tensor);
  for (const at::TensorList batch : batches_of(rest, batch_bytes())) gather_batch(batch, waiter);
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
    waiter.give_up(describe_mismatch(spec_.world_ranks[0], calls[0].describe(),
                                     spec_.world_ranks[rank], calls[rank].describe()));
  }
}

std::unique_ptr<Transport> C10dTransport::open_channel(Waiter& waiter) {
  return std::make_unique<C10dTransport>(next_spec(), waiter);
}

}  // namespace torchrig::detail
