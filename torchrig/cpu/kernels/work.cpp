#include "torchrig/cpu/kernels/work.h"

#include <array>
#include <memory>
#include <vector>

#include <ATen/Parallel.h>

namespace torchrig::detail {
namespace {

// They take a few microseconds, as does a thread's start.
constexpr int64_t kTermsForAThread = 1 << 17;
constexpr int64_t kMostKeptScratchLines = (16 << 20) / 64;

struct ScratchBuffer {
  struct alignas(64) Line {
    std::array<float, 16> floats;
  };

  std::unique_ptr<Line[]> lines;
  int64_t count = 0;
};

// The scopes of a thread nest, and each depth has a buffer.
thread_local std::vector<ScratchBuffer> scratch_buffers;
thread_local size_t scratch_depth = 0;

}  // namespace

void in_parallel(int64_t terms, c10::function_ref<void(Portion)> body) {
  const int64_t count = terms < 2 * kTermsForAThread || at::in_parallel_region()
                            ? 1
                            : std::min<int64_t>(terms / kTermsForAThread, at::get_num_threads());
  if (count == 1) return body({});
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body({i, count});
  });
}

void in_parallel(int64_t terms, int64_t rows, int64_t columns,
                 c10::function_ref<void(Portion, Portion)> body) {
  in_parallel(terms, [&](Portion all) {
    const auto outline = [&](int64_t down) { return (rows / down) + (columns * down / all.count); };
    int64_t down = 1;
    for (int64_t other = 2; other <= all.count; ++other) {
      if (all.count % other == 0 && outline(other) <= outline(down)) down = other;
    }
    const int64_t across = all.count / down;
    body({all.index / across, down}, {all.index % across, across});
  });
}

Scratch::Scratch(int64_t floats) {
  if (scratch_depth == scratch_buffers.size()) scratch_buffers.emplace_back();
  ScratchBuffer& buffer = scratch_buffers[scratch_depth];
  if (const int64_t count = pieces(floats + 1, 16); count > buffer.count)
    buffer = {std::make_unique_for_overwrite<ScratchBuffer::Line[]>(count), count};
  data_ = reinterpret_cast<float*>(buffer.lines.get());
  ++scratch_depth;
}

Scratch::~Scratch() {
  ScratchBuffer& buffer = scratch_buffers[--scratch_depth];
  if (buffer.count > kMostKeptScratchLines) buffer = {};
}

}  // namespace torchrig::detail
