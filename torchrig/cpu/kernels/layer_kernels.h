#pragma once

#include <array>
#include <span>

#include "torchrig/cpu/kernels/product_kernel.h"
#include "torchrig/cpu/kernels/work.h"

// The layers of inference and a few of training, in float32 and on all of LibTorch's threads. Each
// reads its weights where they are, in PyTorch's own layout. No size is 0.
namespace torchrig::detail {

/// What is done to each element. The last four take a second operand.
enum class ElementFunction : uint8_t {
  kIdentity,
  kAffine,     ///< a * x + b
  kClamp,      ///< To the range from a to b.
  kLeakyRelu,  ///< With the slope a.
  kElu,        ///< With a for alpha.
  kHardSigmoid,
  kHardSwish,
  kSigmoid,
  kSilu,
  kTanh,
  kGelu,
  kGeluTanh,
  kAbs,
  kSqrt,
  kRsqrt,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
};

struct Activation {
  ElementFunction function = ElementFunction::kIdentity;
  float a = 0;
  float b = 0;
};

/// A layer's result, whose rows have no gaps, and the epilogue that each element passes while it is
/// in the cache: activation(scale * x + shift + residual). The pointers of that may be null.
struct Output {
  float* data = nullptr;
  int64_t columns = 0;
  /// For each column.
  const float* scale = nullptr;
  const float* shift = nullptr;
  Activation activation = {};
  /// Laid out as the result is.
  const float* residual = nullptr;
  bool adds_residual_last = false;
};

/// The int8 weights of a row, and the inputs that meet them, have a scale for each block of these.
constexpr int64_t kQuantizedBlock = 32;

/// A linear layer. Its weights have a row for each column of the output.
struct Projection {
  enum class Type : uint8_t { kFloat, kBFloat16, kInt8 };

  const void* weights = nullptr;
  Type type = Type::kFloat;
  /// In elements. Only float32 weights may have a `depth_stride` above 1, and then no `row_stride`.
  int64_t row_stride = 0;
  int64_t depth_stride = 1;
  /// For int8, with no gaps.
  const float* scales = nullptr;
  Output output = {};
};

struct InputRows {
  const float* data = nullptr;
  int64_t count = 0;
  int64_t depth = 0;
  int64_t stride = 0;
};

/// For some rows of a linear layer: y becomes scale * (y + x * down^T * up) + shift.
struct LowRankRows {
  Range rows;
  /// It may be 0. Both matrices have that many rows, with no gaps.
  int64_t rank = 0;
  const float* down = nullptr;
  const float* up = nullptr;
  /// For each column, or null.
  const float* scale = nullptr;
  const float* shift = nullptr;
};

/// How a window slides along one side of an image.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  /// Where a tap of an output's window lies. That may be outside the image.
  int64_t place(int64_t out, int64_t tap) const {
    return (out * stride) - padding + (tap * dilation);
  }
  bool has(int64_t place) const {
    return static_cast<uint64_t>(place) < static_cast<uint64_t>(input);
  }
};

constexpr int64_t kMostWindowTaps = 1024;

/// Channels-last images with no gaps, and the windows on them.
struct Windows {
  const float* data = nullptr;
  int64_t images = 0;
  int64_t channels = 0;
  WindowAxis y = {};
  WindowAxis x = {};

  int64_t taps() const { return y.taps * x.taps; }
  int64_t count() const { return images * y.output * x.output; }
  const float* pixel(int64_t image, int64_t row, int64_t column) const {
    return data + ((((image * y.input) + row) * x.input) + column) * channels;
  }
};

/// Elements by batch, head and position, and then adjacent.
template <typename Element>
struct HeadsView {
  Element* data = nullptr;
  std::array<int64_t, 3> strides = {};

  Element* at(int64_t batch, int64_t head, int64_t position) const {
    return data + (batch * strides[0]) + (head * strides[1]) + (position * strides[2]);
  }
};

/// As scaled_dot_product_attention. A query that may see no key gives zeros.
struct Attention {
  int64_t batch = 0;
  int64_t heads = 0;
  /// The heads of queries that share one head of keys and values.
  int64_t group = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;
  int64_t value_depth = 0;
  float scale = 1;
  bool is_causal = false;
  HeadsView<const float> query = {};
  HeadsView<const float> key = {};
  HeadsView<const float> value = {};
  HeadsView<float> out = {};
  /// Either mask, or both, may be null.
  HeadsView<const float> added = {};
  HeadsView<const uint8_t> allowed = {};
  /// If not null, each of the batch has `starts[i + 1] - starts[i]` queries and keys. Its other
  /// results are zeros.
  const int64_t* starts = nullptr;
};

/// One step of a chain of element-wise functions. Its operands are numbered: first the chain's
/// inputs, and then the results of the steps before it.
struct ChainStep {
  Activation activation = {};
  uint8_t first = 0;
  uint8_t second = 0;
};

constexpr size_t kMostChainInputs = 6;
constexpr size_t kMostChainSteps = 16;

/// Its result is that of its last step.
struct ElementChain {
  std::span<const ChainStep> steps;
  std::span<const MatrixView> inputs;
  int64_t rows = 0;
  int64_t columns = 0;
  float* out = nullptr;
  int64_t out_stride = 0;
};

/// Whether a chain with that function has gradients. The others have kinks, at which LibTorch's
/// operators differ among themselves.
constexpr bool is_smooth(ElementFunction function) {
  return function == ElementFunction::kAffine ||
         (function >= ElementFunction::kSigmoid && function != ElementFunction::kAbs);
}

/// The backward pass of a chain of smooth functions, on arrays of one length.
struct ChainGradients {
  std::span<const ChainStep> steps;
  std::span<const float* const> inputs;
  int64_t count = 0;
  const float* of_result = nullptr;
  /// Null for those that are not wanted.
  std::span<float* const> of_inputs;
};

/// Rows of logits with no gaps, each of which is replaced by the gradient of its loss.
struct CrossEntropyRows {
  float* logits = nullptr;
  int64_t rows = 0;
  int64_t classes = 0;
  /// Each is a class, or `ignored`.
  const int64_t* targets = nullptr;
  int64_t ignored = 0;
  float smoothing = 0;
  float* losses = nullptr;
};

/// The weight and the bias may be null.
struct ChannelNorm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  const float* mean = nullptr;
  const float* variance = nullptr;
  float eps = 0;
};

using LinearKernel = void (*)(const InputRows& input, std::span<const Projection> projections);

struct LayerKernels {
  /// Several layers on one input, which is packed once. Their weights are not int8.
  LinearKernel linear;
  /// In place, and with no epilogue.
  void (*add_low_rank)(const InputRows& input, std::span<const LowRankRows> updates,
                       const Output& output);
  /// The weights are by output, channel, row and column.
  void (*convolution)(const Windows& input, const float* weights, const Output& output);
  void (*depthwise_convolution)(const Windows& input, const float* weights, const Output& output);
  void (*max_pool)(const Windows& input, float* out);
  /// The mean of each image's pixels.
  void (*mean_pool)(const Windows& input, float* out);
  void (*attention)(const Attention& attention);
  /// Each row is divided by its deviation, or without `centres` by its root mean square.
  void (*normalize)(const InputRows& input, float eps, bool centres, const Output& output);
  /// Nothing but the epilogue.
  void (*finish)(const InputRows& input, const Output& output);
  /// The scale and the shift that a BatchNorm after this bias, which may be null, comes to.
  void (*fold_norm)(const ChannelNorm& norm, const float* bias, int64_t channels, float* scale,
                    float* shift);
  void (*chain_gradients)(const ChainGradients& chain);
  void (*cross_entropy)(const CrossEntropyRows& rows);
  /// The last two run on the calling thread.
  void (*chain)(const ElementChain& chain);
  /// Passes a block of the output through its epilogue.
  void (*finish_rows)(const Output& output, Range rows, Range columns);
};

/// Null if this build has none for that set. The caller makes sure that the processor has it.
const LayerKernels* layer_kernels(InstructionSet set);

/// For int8 weights. A row's result has the same bits whatever the other rows are.
LinearKernel int8_linear_kernel(InstructionSet set, bool has_dot_product);

}  // namespace torchrig::detail
