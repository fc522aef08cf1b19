#include "torchrig/cpu/convolution_gradients.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "torchrig/core/vectorize.h"

// A tile of 2 by 2 outputs is Y = A'[(G g G') * (B' d B)]A, for the filter g and the 4 by 4 inputs
// d under it, where ' transposes and * multiplies point by point. Over the channels, each of the 16
// points is a matrix product. The gradients go through the same steps backwards.
namespace torchrig::detail {
namespace {

template <size_t Rows, size_t Columns>
using Basis = std::array<std::array<float, Columns>, Rows>;

template <size_t Rows, size_t Columns>
constexpr Basis<Columns, Rows> transpose_of(const Basis<Rows, Columns>& basis) {
  Basis<Columns, Rows> result{};
  for (size_t i = 0; i < Rows * Columns; ++i)
    result[i % Columns][i / Columns] = basis[i / Columns][i % Columns];
  return result;
}

constexpr Basis<4, 4> kFromInput{{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}}};
constexpr Basis<4, 3> kFromFilter{{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}};
constexpr Basis<4, 2> kFromOutput{{{1, 0}, {1, 1}, {1, -1}, {0, -1}}};
constexpr auto kToInput = transpose_of(kFromInput);
constexpr auto kToFilter = transpose_of(kFromFilter);

constexpr int64_t kPoints = 16;
constexpr int64_t kChannelLanes = 8;
constexpr int64_t kLeastTiles = 64;
// The work is cut too coarsely for many threads, and a gain is measured only up to here.
constexpr int kMostThreads = 2;
// The tiles that are transformed at a time, which bounds the memory.
constexpr int64_t kChunkTiles = kMostRowsByRows;

using Channels [[gnu::vector_size(4 * kChannelLanes), gnu::aligned(4), gnu::may_alias]] = float;
// Where each point of a square has its channels. Null is outside the image.
using Square = std::array<float*, kPoints>;

// to = M from M', or with Adds to += that, for the channels from `begin` to `end`.
template <const auto& M, bool Adds = false>
TORCHRIG_WIDE_VECTORS void transform(const Square& from, const Square& to, int64_t begin,
                                     int64_t end) {
  constexpr size_t kOut = M.size();
  constexpr size_t kIn = M[0].size();
  for (int64_t c = begin; c < end; c += kChannelLanes) {
    Channels half[kOut * kIn] = {};
#pragma GCC unroll 16
    for (size_t i = 0; i < kIn * kIn; ++i) {
      const Channels value =
          from[i] != nullptr ? *reinterpret_cast<Channels*>(from[i] + c) : Channels{};
#pragma GCC unroll 4
      for (size_t row = 0; row < kOut; ++row) {
        if (M[row][i / kIn] != 0) half[(row * kIn) + (i % kIn)] += M[row][i / kIn] * value;
      }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kOut * kOut; ++i) {
      if (to[i] == nullptr) continue;
      Channels& place = *reinterpret_cast<Channels*>(to[i] + c);
      Channels sum = Adds ? place : Channels{};
#pragma GCC unroll 4
      for (size_t k = 0; k < kIn; ++k) {
        if (M[i % kOut][k] != 0) sum += M[i % kOut][k] * half[(i / kOut * kIn) + k];
      }
      place = sum;
    }
  }
}

// A batch of images, or of filters, with the channels last.
class Pixels {
 public:
  explicit Pixels(const at::Tensor& tensor)
      : tensor_(tensor.contiguous(at::MemoryFormat::ChannelsLast)),
        // Those that are written to are new tensors.
        data_(const_cast<float*>(tensor_.const_data_ptr<float>())),
        channels_(tensor.size(1)),
        height_(tensor.size(2)),
        width_(tensor.size(3)) {}

  const at::Tensor& tensor() const { return tensor_; }

  Square square(int64_t image, int64_t top, int64_t left, int64_t side) const {
    Square points{};
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + side, height_); ++y) {
      for (int64_t x = std::max<int64_t>(left, 0); x < std::min(left + side, width_); ++x) {
        points[((y - top) * side) + x - left] =
            data_ + (((((image * height_) + y) * width_) + x) * channels_);
      }
    }
    return points;
  }

  // A tile's 2 by 2 pixels, with a margin around them.
  Square tile(int64_t index, int64_t margin) const {
    const int64_t across = at::divup(width_, 2);
    const int64_t down = at::divup(height_, 2);
    return square(index / across / down, (index / across % down * 2) - margin,
                  (index % across * 2) - margin, 2 + (2 * margin));
  }

 private:
  at::Tensor tensor_;
  float* data_;
  int64_t channels_;
  int64_t height_;
  int64_t width_;
};

// One matrix for each point. They lie a cache line further apart than they are long, so that a
// row's 16 points fall on different sets of the cache.
class PointMatrices {
 public:
  PointMatrices(int64_t rows, int64_t columns)
      : columns_(columns),
        stride_((rows * columns) + 16),
        memory_(at::empty({kPoints * stride_}, at::kFloat)),
        data_(memory_.mutable_data_ptr<float>()) {}

  float* data(int64_t point) const { return data_ + (point * stride_); }
  MatrixView view(int64_t point) const { return {data(point), columns_, 1}; }
  Square row(int64_t index) const {
    Square points{};
    for (int64_t point = 0; point < kPoints; ++point)
      points[point] = data(point) + (index * columns_);
    return points;
  }

 private:
  int64_t columns_;
  int64_t stride_;
  at::Tensor memory_;
  float* data_;
};

template <typename Body>
void for_each_index(int64_t count, const Body& body) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

int64_t count_tiles(const at::Tensor& images) {
  return images.size(0) * at::divup(images.size(2), 2) * at::divup(images.size(3), 2);
}

at::Tensor empty_channels_last(const at::Tensor& like) {
  return at::empty(like.sizes(), at::dtype(at::kFloat), at::MemoryFormat::ChannelsLast);
}

at::Tensor input_gradient(ProductKernel kernel, const Pixels& gradient, const at::Tensor& input,
                          const Pixels& filters) {
  const int64_t outs = filters.tensor().size(0);
  const int64_t ins = input.size(1);
  const PointMatrices weights(outs, ins);
  for_each_index(outs, [&](int64_t out) {
    transform<kFromFilter>(filters.square(out, 0, 0, 3), weights.row(out), 0, ins);
  });
  const Pixels result(empty_channels_last(input).zero_());
  const PointMatrices above(kChunkTiles, outs);
  const PointMatrices below(kChunkTiles, ins);
  for (int64_t first = 0; first < count_tiles(input); first += kChunkTiles) {
    const int64_t tiles = std::min(kChunkTiles, count_tiles(input) - first);
    for_each_index(tiles, [&](int64_t t) {
      transform<kFromOutput>(gradient.tile(first + t, 0), above.row(t), 0, outs);
    });
    for_each_index(kPoints, [&](int64_t point) {
      kernel({tiles, ins, outs, above.view(point), weights.view(point), below.data(point), ins, 1,
              0, outs <= 128 ? Streamed::kOut : Streamed::kRightByRows});
    });
    // Tiles overlap, so threads take different channels, in whole cache lines.
    at::parallel_for(0, at::divup(ins, 16), 1, [&](int64_t begin, int64_t end) {
      for (int64_t t = 0; t < tiles; ++t) {
        transform<kToInput, true>(below.row(t), result.tile(first + t, 1), 16 * begin,
                                  std::min(16 * end, ins));
      }
    });
  }
  return result.tensor();
}

at::Tensor weight_gradient(ProductKernel kernel, const Pixels& gradient, const Pixels& input,
                           const at::Tensor& weight) {
  const int64_t outs = weight.size(0);
  const int64_t ins = weight.size(1);
  const PointMatrices sums(outs, ins);
  const PointMatrices above(kChunkTiles, outs);
  const PointMatrices below(kChunkTiles, ins);
  for (int64_t first = 0; first < count_tiles(input.tensor()); first += kChunkTiles) {
    const int64_t tiles = std::min(kChunkTiles, count_tiles(input.tensor()) - first);
    for_each_index(tiles, [&](int64_t t) {
      transform<kFromOutput>(gradient.tile(first + t, 0), above.row(t), 0, outs);
      transform<kFromInput>(input.tile(first + t, 1), below.row(t), 0, ins);
    });
    for_each_index(kPoints, [&](int64_t point) {
      kernel({outs, ins, tiles, above.view(point).transposed(), below.view(point), sums.data(point),
              ins, 1, first == 0 ? 0.0F : 1.0F, Streamed::kOut});
    });
  }
  const Pixels result(empty_channels_last(weight));
  for_each_index(outs, [&](int64_t out) {
    transform<kToFilter>(sums.row(out), result.square(out, 0, 0, 3), 0, ins);
  });
  return result.tensor();
}

}  // namespace

bool convolution_gradients_gain(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& weight, Bounds bounds) {
  if (input.dim() != 4 || weight.dim() != 4 || at::get_num_threads() > kMostThreads) return false;
  const int64_t outs = weight.size(0);
  const int64_t ins = input.size(1);
  return weight.sizes().equals({outs, ins, 3, 3}) &&
         gradient.sizes().equals({input.size(0), outs, input.size(2), input.size(3)}) &&
         std::min(outs, ins) >= least_convolution_channels(bounds) && outs % kChannelLanes == 0 &&
         ins % kChannelLanes == 0 && std::min(input.size(2), input.size(3)) >= 4 &&
         count_tiles(input) >= kLeastTiles;
}

std::pair<at::Tensor, at::Tensor> convolution_gradients(ProductKernel kernel,
                                                        const at::Tensor& gradient,
                                                        const at::Tensor& input,
                                                        const at::Tensor& weight, bool of_input,
                                                        bool of_weight) {
  const Pixels above(gradient);
  return {of_input ? input_gradient(kernel, above, input, Pixels(weight)) : at::Tensor(),
          of_weight ? weight_gradient(kernel, above, Pixels(input), weight) : at::Tensor()};
}

}  // namespace torchrig::detail
