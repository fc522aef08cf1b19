#pragma once

#include <algorithm>
#include <cstdint>

#include <c10/util/FunctionRef.h>

#include "torchrig/core/range.h"
#include "torchrig/core/scope.h"

// How kernels cut their work, share it among LibTorch's threads, and get memory for it.
namespace torchrig::detail {

constexpr int64_t pieces(int64_t length, int64_t piece) {
  return (length + piece - 1) / piece;
}

constexpr int64_t padded(int64_t length, int64_t step) {
  return pieces(length, step) * step;
}

/// The length of equal pieces of about `most` at most, as a multiple of `step`.
constexpr int64_t even_piece(int64_t length, int64_t most, int64_t step) {
  return padded(pieces(length, pieces(length, most)), step);
}

/// One thread's part of a length.
struct Portion {
  int64_t index = 0;
  int64_t count = 1;

  /// It starts at a multiple of `step`, and may be empty.
  Range of(int64_t length, int64_t step = 1) const {
    const int64_t steps = pieces(length, step);
    return {std::min(length, (((steps * index) + (count / 2)) / count) * step),
            std::min(length, (((steps * (index + 1)) + (count / 2)) / count) * step)};
  }
};

/// Runs `body` on as many threads as pay for about this many multiply-adds.
void in_parallel(int64_t terms, c10::function_ref<void(Portion)> body);

/// The same for a result of rows and columns, which is cut into blocks that are nearly square.
void in_parallel(int64_t terms, int64_t rows, int64_t columns,
                 c10::function_ref<void(Portion rows, Portion columns)> body);

/// Memory on a cache line's start, which this thread keeps for its next kernel unless it is large.
class Scratch : Immovable {
 public:
  [[nodiscard]] explicit Scratch(int64_t floats);
  ~Scratch();

  float* data() const { return data_; }

 private:
  float* data_;
};

}  // namespace torchrig::detail
