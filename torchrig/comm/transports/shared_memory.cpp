#include "torchrig/comm/transports/shared_memory.h"

#include <cstring>

#include "torchrig/comm/transports/reduce_kernel.h"

namespace torchrig::detail {
namespace {

constexpr size_t kCacheLine = 64;
// Up to this, one barrier matters more than dividing up the additions.
constexpr size_t kSmallMessageBytes = 32 << 10;

// `count` elements of one tensor from `first` on, which sit at `place` in a buffer.
struct Piece {
  size_t tensor;
  int64_t first;
  int64_t count;
  size_t place;
};

// Cuts the tensors, or with `ranks` above 1 a shard of each, into rounds of at most `room` bytes.
// There is always one round, so that ranks whose calls differ meet and notice.
template <typename Round>
void for_each_round(SharedSegment& segment, at::TensorList tensors, int ranks, size_t room,
                    const Round& round) {
  std::vector<Piece> pieces;
  size_t used = 0;
  const auto flush = [&] {
    segment.start_round();
    round(pieces);
    pieces.clear();
    used = 0;
  };
  for (size_t t = 0; t < tensors.size(); ++t) {
    const int64_t numel = tensors[t].numel();
    const int64_t length = ranks == 1 ? numel : shard_stride(numel, ranks);
    const size_t element = tensors[t].element_size();
    for (int64_t first = 0; first < length; first += pieces.back().count) {
      if (used == room) flush();
      const int64_t count = std::min(length - first, static_cast<int64_t>((room - used) / element));
      pieces.push_back({t, first, count, used});
      used += round_up(count * element, kCacheLine);
    }
  }
  flush();
}

std::byte* element_at(const at::Tensor& tensor, int64_t index) {
  return static_cast<std::byte*>(tensor.data_ptr()) + (index * tensor.element_size());
}

void copy_out(const at::Tensor& tensor, Range range, std::byte* to) {
  if (range.size() > 0)
    std::memcpy(to, element_at(tensor, range.begin), range.size() * tensor.element_size());
}

void copy_in(const at::Tensor& tensor, Range range, const std::byte* from) {
  if (range.size() > 0)
    std::memcpy(element_at(tensor, range.begin), from, range.size() * tensor.element_size());
}

Range range_of(const Piece& piece) {
  return {piece.first, piece.first + piece.count};
}

}  // namespace

size_t SharedMemoryTransport::lane_bytes() const {
  return SharedSegment::kBufferBytes / segment_->size() / kCacheLine * kCacheLine;
}

void SharedMemoryTransport::reduce_piece(std::byte* own, size_t place, int64_t count,
                                         at::ScalarType dtype, Reduce op) const {
  c10::SmallVector<const std::byte*, 16> inputs;
  for (int member = 0; member < segment_->size(); ++member) {
    inputs.push_back(member == segment_->index() ? own : segment_->buffer(member) + place);
  }
  reduce_elements(own, {inputs.data(), inputs.size()}, count, dtype, op);
}

void SharedMemoryTransport::all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) {
  all_reduce_showing(tensors, op, {}, waiter);
}

void SharedMemoryTransport::all_reduce_showing(at::TensorList tensors, Reduce op,
                                               const ChunkVisitor& visit, Waiter& waiter) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  // Two ranks move the same bytes either way.
  if (bytes <= kSmallMessageBytes || segment_->size() == 2) {
    reduce_in_one_pass(tensors, op, visit, waiter);
  } else {
    reduce_by_shards(tensors, tensors, op, visit, visit, waiter);
  }
}

void SharedMemoryTransport::reduce_in_one_pass(at::TensorList tensors, Reduce op,
                                               const ChunkVisitor& visit, Waiter& waiter) {
  for_each_round(*segment_, tensors, 1, SharedSegment::kBufferBytes, [&](const auto& pieces) {
    for (const Piece& piece : pieces) {
      copy_out(tensors[piece.tensor], range_of(piece),
               segment_->buffer(segment_->index()) + piece.place);
    }
    segment_->barrier(waiter);
    for (const Piece& piece : pieces) {
      const at::Tensor& tensor = tensors[piece.tensor];
      reduce_piece(element_at(tensor, piece.first), piece.place, piece.count, tensor.scalar_type(),
                   op);
      if (visit) visit({{piece.tensor, range_of(piece)}});
    }
  });
}

// A buffer has one lane for each rank. Its owner puts its terms for the others' shards in their
// lanes, and later the result for its own shard in its own lane.
void SharedMemoryTransport::reduce_by_shards(at::TensorList reduced, at::TensorList gathered,
                                             Reduce op, const ChunkVisitor& visit,
                                             const ChunkVisitor& visit_others, Waiter& waiter) {
  const at::TensorList shapes = reduced.empty() ? gathered : reduced;
  const int ranks = segment_->size();
  const int own = segment_->index();
  const size_t lane = lane_bytes();
  const auto range = [&](const Piece& piece, int rank) {
    const Range shard = shard_of(shapes[piece.tensor].numel(), rank, ranks);
    return Range{std::min(shard.end, shard.begin + piece.first),
                 std::min(shard.end, shard.begin + piece.first + piece.count)};
  };
  const auto for_others = [&](const std::vector<Piece>& pieces, const auto& action) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == own) continue;
      for (const Piece& piece : pieces) action(piece, rank, (rank * lane) + piece.place);
    }
  };
  for_each_round(*segment_, shapes, ranks, lane, [&](const std::vector<Piece>& pieces) {
    if (!reduced.empty() || gathered.empty()) {
      for_others(pieces, [&](const Piece& piece, int rank, size_t place) {
        copy_out(reduced[piece.tensor], range(piece, rank), segment_->buffer(own) + place);
      });
      segment_->barrier(waiter);
    }
    std::vector<Chunk> ready;
    for (const Piece& piece : pieces) {
      const Range mine = ready.emplace_back(piece.tensor, range(piece, own)).second;
      if (reduced.empty()) continue;
      const at::Tensor& tensor = reduced[piece.tensor];
      reduce_piece(element_at(tensor, mine.begin), (own * lane) + piece.place, mine.size(),
                   tensor.scalar_type(), op);
    }
    if (visit) visit(ready);
    if (gathered.empty()) return;
    for (const Piece& piece : pieces) {
      copy_out(gathered[piece.tensor], range(piece, own),
               segment_->buffer(own) + (own * lane) + piece.place);
    }
    segment_->barrier(waiter);
    for_others(pieces, [&](const Piece& piece, int rank, size_t place) {
      copy_in(gathered[piece.tensor], range(piece, rank), segment_->buffer(rank) + place);
      if (visit_others) visit_others({{piece.tensor, range(piece, rank)}});
    });
  });
}

void SharedMemoryTransport::all_to_all(const at::Tensor& sent, const at::Tensor& received,
                                       Waiter& waiter) {
  const int own = segment_->index();
  const at::Tensor first_row = sent[0];
  for_each_round(*segment_, first_row, 1, lane_bytes(), [&](const auto& pieces) {
    const auto in_row = [&](int row) {
      const Range range = pieces.empty() ? Range{} : range_of(pieces.front());
      const int64_t start = row * first_row.numel();
      return Range{start + range.begin, start + range.end};
    };
    for (int member = 0; member < segment_->size(); ++member)
      copy_out(sent, in_row(member), segment_->buffer(own) + (member * lane_bytes()));
    segment_->barrier(waiter);
    for (int member = 0; member < segment_->size(); ++member)
      copy_in(received, in_row(member), segment_->buffer(member) + (own * lane_bytes()));
  });
}

void SharedMemoryTransport::broadcast(at::TensorList tensors, int root, Waiter& waiter) {
  const bool sends = root == segment_->index();
  for_each_round(*segment_, tensors, 1, SharedSegment::kBufferBytes, [&](const auto& pieces) {
    if (!sends) segment_->barrier(waiter);
    for (const Piece& piece : pieces) {
      (sends
           ? copy_out(tensors[piece.tensor], range_of(piece), segment_->buffer(root) + piece.place)
           : copy_in(tensors[piece.tensor], range_of(piece), segment_->buffer(root) + piece.place));
    }
    if (sends) segment_->barrier(waiter);
  });
}

void SharedMemoryTransport::all_gather(const at::Tensor& own, const at::Tensor& all,
                                       Waiter& waiter) {
  for_each_round(*segment_, own, 1, SharedSegment::kBufferBytes, [&](const auto& pieces) {
    const Range range = pieces.empty() ? Range{} : range_of(pieces.front());
    copy_out(own, range, segment_->buffer(segment_->index()));
    segment_->barrier(waiter);
    for (int member = 0; member < segment_->size(); ++member) {
      const int64_t row = member * own.numel();
      copy_in(all, {row + range.begin, row + range.end}, segment_->buffer(member));
    }
  });
}

void SharedMemoryTransport::agree(Waiter& waiter) {
  segment_->barrier(waiter);
}

}  // namespace torchrig::detail
