#include "torchrig/inference/fused_calls.h"

#include <ATen/ExpandUtils.h>

#include "torchrig/cpu/activation_memory.h"
#include "torchrig/cpu/processor.h"
#include "torchrig/cpu/real_tokens.h"
#include "torchrig/cpu/smooth_chains.h"
#include "torchrig/inference/fused_operators.h"

namespace torchrig::detail {
namespace {

const float* floats_of(const at::Tensor& tensor) {
  return tensor.const_data_ptr<float>();
}

// False unless the argument is None, or has this many adjacent floats.
bool read_vector(const c10::IValue& argument, int64_t size, const float*& data) {
  if (argument.isNone()) return true;
  const at::Tensor& tensor = argument.toTensor();
  if (!is_readable(tensor) || tensor.dim() != 1 || tensor.size(0) != size ||
      !tensor.is_contiguous())
    return false;
  data = floats_of(tensor);
  return true;
}

// A new result, and what a layer's last arguments say is to be done to it.
class Epilogue {
 public:
  // The columns are the dimension `inner` of `sizes`, as for new_activation().
  Epilogue(Arguments all, at::IntArrayRef sizes, int64_t inner) {
    const Arguments given = all.last(11);
    const int64_t columns = inner < 0 ? sizes.back() : sizes[inner];
    const auto* const name = std::ranges::find(kActivationNames, given[2].toStringRef());
    ChannelNorm norm{.eps = static_cast<float>(given[10].toDouble())};
    if (name == kActivationNames.end() || !read_vector(given[0], columns, output_.shift) ||
        !read_vector(given[6], columns, norm.weight) ||
        !read_vector(given[7], columns, norm.bias) || !read_vector(given[8], columns, norm.mean) ||
        !read_vector(given[9], columns, norm.variance))
      return;
    if (!given[1].isNone()) {
      const at::Tensor& residual = given[1].toTensor();
      if (!is_readable(residual) || !at::is_expandable_to(residual.sizes(), sizes)) return;
      residual_ = laid_out(residual.sizes() == sizes ? residual : residual.expand(sizes), inner);
      output_.residual = floats_of(residual_);
    }
    if (norm.mean != nullptr) {
      float* const folded = folded_.emplace(2 * columns).data();
      present_kernels()->fold_norm(norm, output_.shift, columns, folded, folded + columns);
      output_.scale = folded;
      output_.shift = folded + columns;
    }
    result_ = new_activation(sizes, inner);
    output_.data = result_.mutable_data_ptr<float>();
    output_.columns = columns;
    output_.activation = {static_cast<ElementFunction>(name - kActivationNames.begin()),
                          static_cast<float>(given[3].toDouble()),
                          static_cast<float>(given[4].toDouble())};
    output_.adds_residual_last = given[5].toBool();
  }

  bool fits() const { return result_.defined(); }
  const Output& output() const { return output_; }
  at::Tensor take_result() { return std::move(result_); }

 private:
  Output output_;
  at::Tensor result_;
  at::Tensor residual_;
  std::optional<Scratch> folded_;
};

// A tensor as rows of its last dimension.
struct RowsOf {
  explicit RowsOf(const at::Tensor& tensor)
      : kept(tensor.dim() == 2 && tensor.stride(1) == 1 ? tensor : laid_out(tensor)),
        rows{floats_of(kept), kept.numel() / kept.size(-1), kept.size(-1),
             kept.is_contiguous() ? kept.size(-1) : kept.stride(0)} {}

  at::Tensor kept;
  InputRows rows;
};

// Only the `columns` of its output are set.
std::optional<Projection> projection_of(const at::Tensor& input, const at::Tensor& weight,
                                        const c10::IValue& scales, bool is_transposed) {
  const int64_t rows = is_transposed ? 1 : 0;
  const at::ScalarType dtype = weight.scalar_type();
  if (!is_readable(input) || input.dim() == 0 || !is_readable(weight, dtype) || weight.dim() != 2 ||
      weight.size(1 - rows) != input.size(-1))
    return std::nullopt;
  Projection p{.weights = weight.const_data_ptr(),
               .row_stride = weight.stride(rows),
               .depth_stride = input.size(-1) == 1 ? 1 : weight.stride(1 - rows),
               .output = {.columns = weight.size(rows)}};
  if (dtype == at::kFloat && (p.depth_stride == 1 || p.row_stride == 1)) return p;
  if (p.depth_stride != 1) return std::nullopt;
  p.type = Projection::Type::kBFloat16;
  if (dtype == at::kBFloat16 && scales.isNone()) return p;
  if (dtype != at::kChar || scales.isNone()) return std::nullopt;
  const at::Tensor& factors = scales.toTensor();
  if (!is_readable(factors) || !factors.is_contiguous() ||
      factors.sizes() != at::IntArrayRef{p.output.columns, pieces(input.size(-1), kQuantizedBlock)})
    return std::nullopt;
  p.type = Projection::Type::kInt8;
  p.scales = floats_of(factors);
  return p;
}

at::DimVector with_last_size(const at::Tensor& tensor, int64_t size) {
  at::DimVector sizes(tensor.sizes());
  sizes.back() = size;
  return sizes;
}

void project(const at::Tensor& input, std::span<const Projection> projections) {
  static const LinearKernel int8 =
      int8_linear_kernel(instruction_set().value_or(InstructionSet::kNeon), has_int8_dot_product());
  (projections[0].scales != nullptr ? int8 : present_kernels()->linear)(RowsOf(input).rows,
                                                                        projections);
}

// `settings` are the strides, paddings and dilations. An image of one dimension is one row.
std::optional<Windows> windows_on(const at::Tensor& input, at::IntArrayRef taps,
                                  Arguments settings) {
  constexpr int64_t kMostSetting = 1 << 20;
  Windows w{.images = input.size(0), .channels = input.size(1)};
  for (size_t i = 0; i < taps.size(); ++i) {
    std::array<int64_t, 3> values{};
    for (size_t s = 0; s < values.size(); ++s) {
      const auto list = settings[s].toListRef();
      if (list.size() != taps.size()) return std::nullopt;
      values[s] = list[i].toInt();
      if (values[s] < (s == 1 ? 0 : 1) || values[s] > kMostSetting) return std::nullopt;
    }
    if (taps[i] < 1 || taps[i] > kMostWindowTaps) return std::nullopt;
    WindowAxis& axis = i + 1 < taps.size() ? w.y : w.x;
    axis = {input.sizes()[2 + i], 0, taps[i], values[0], values[1], values[2]};
    const int64_t room = axis.input + axis.padding - 1 - axis.place(0, axis.taps - 1);
    if (room < 0) return std::nullopt;
    axis.output = (room / axis.stride) + 1;
  }
  return w.taps() <= kMostWindowTaps ? std::optional(w) : std::nullopt;
}

bool is_channels_last_image(const at::Tensor& tensor) {
  return is_readable(tensor) && tensor.dim() == 4 && is_laid_out(tensor, 1);
}

template <typename Element>
HeadsView<Element> heads_of(const at::Tensor& tensor, Element* data) {
  return {data, {tensor.stride(0), tensor.stride(1), tensor.stride(2)}};
}

using ChainSteps = c10::SmallVector<ChainStep, kMostChainSteps>;

// Empty unless the arguments make a chain that the kernels take.
ChainSteps chain_steps(Arguments arguments) {
  const size_t inputs = arguments[0].toListRef().size();
  const auto code = arguments[1].toListRef();
  const auto constants = arguments[2].toListRef();
  if (code.size() > 3 * kMostChainSteps || inputs > kMostChainInputs) return {};
  ChainSteps steps;
  for (size_t i = 0; i < code.size() / 3; ++i) {
    const auto field = [&](size_t f) { return static_cast<uint8_t>(code[(3 * i) + f].toInt()); };
    const auto constant = [&](size_t c) {
      return static_cast<float>(constants.at((2 * i) + c).toDouble());
    };
    steps.push_back(
        {{static_cast<ElementFunction>(field(0)), constant(0), constant(1)}, field(1), field(2)});
    if (steps[i].activation.function > ElementFunction::kDivide ||
        std::max(field(1), field(2)) >= inputs + i)
      return {};
  }
  return steps;
}

}  // namespace

c10::IValue fused_linear(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  auto p = projection_of(input, arguments[1].toTensor(), arguments[2], arguments[3].toBool());
  if (!p) return {};
  Epilogue epilogue(arguments, with_last_size(input, p->output.columns), -1);
  if (!epilogue.fits()) return {};
  p->output = epilogue.output();
  project(input, {&*p, 1});
  return epilogue.take_result();
}

c10::IValue joined_linear(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const auto weights = arguments[1].toListRef();
  c10::SmallVector<Projection, 4> all;
  c10::List<at::Tensor> results;
  for (size_t i = 0; i < weights.size(); ++i) {
    auto p = projection_of(input, weights[i].toTensor(), arguments[2].toListRef().at(i), false);
    if (!p || p->depth_stride != 1 || (i > 0 && p->type != all[0].type) ||
        !read_vector(arguments[3].toListRef().at(i), p->output.columns, p->output.shift))
      return {};
    at::Tensor result = new_activation(with_last_size(input, p->output.columns));
    p->output.data = result.mutable_data_ptr<float>();
    results.push_back(std::move(result));
    all.push_back(*p);
  }
  if (!all.empty()) project(input, {all.data(), all.size()});
  return results;
}

c10::IValue fused_convolution(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  if (!is_readable(input) || !is_readable(weight) || input.dim() != weight.dim() ||
      (input.dim() != 3 && input.dim() != 4))
    return {};
  const int64_t groups = arguments[5].toInt();
  const bool is_depthwise = groups > 1;
  auto w = windows_on(input, weight.sizes().slice(2), arguments.subspan(2, 3));
  if (!w || groups < 1 || weight.size(1) != (is_depthwise ? 1 : w->channels) ||
      (is_depthwise && (groups != w->channels || groups != weight.size(0))))
    return {};
  at::DimVector sizes{w->images, weight.size(0), w->y.output, w->x.output};
  if (input.dim() == 3) sizes.erase(sizes.begin() + 2);
  Epilogue epilogue(arguments, sizes, 1);
  if (!epilogue.fits()) return {};
  const at::Tensor images = laid_out(input, 1);
  w->data = floats_of(images);
  const LayerKernels& kernels = *present_kernels();
  (is_depthwise ? kernels.depthwise_convolution : kernels.convolution)(
      *w, floats_of(laid_out(weight)), epilogue.output());
  return epilogue.take_result();
}

c10::IValue fused_batch_norm(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  if (!is_readable(input) || input.dim() < 2 || !is_laid_out(input, 1)) return {};
  Epilogue epilogue(arguments, input.sizes(), 1);
  if (!epilogue.fits()) return {};
  const int64_t channels = input.size(1);
  present_kernels()->finish({floats_of(input), input.numel() / channels, channels, channels},
                            epilogue.output());
  return epilogue.take_result();
}

c10::IValue fused_norm(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  Output output{.columns = arguments[1].toInt()};
  if (!is_readable(input) || input.dim() == 0 || input.size(-1) != output.columns ||
      !read_vector(arguments[2], output.columns, output.scale) ||
      !read_vector(arguments[3], output.columns, output.shift))
    return {};
  at::Tensor result = new_activation(input.sizes());
  output.data = result.mutable_data_ptr<float>();
  present_kernels()->normalize(RowsOf(input).rows, static_cast<float>(arguments[4].toDouble()),
                               arguments[5].toBool(), output);
  return result;
}

c10::IValue fused_attention(Arguments arguments) {
  std::array<at::Tensor, 3> inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = arguments[i].toTensor();
    if (!is_readable(input) || input.dim() != 4) return {};
    inputs[i] = input.stride(3) == 1 ? input : laid_out(input);
  }
  const auto& [query, key, value] = inputs;
  const int64_t heads = query.size(1);
  if (key.sizes().slice(0, 3) != value.sizes().slice(0, 3) || key.size(0) != query.size(0) ||
      key.size(3) != query.size(3) ||
      (arguments[6].toBool() ? heads % key.size(1) != 0 : heads != key.size(1)))
    return {};
  Attention a{.batch = query.size(0),
              .heads = heads,
              .group = heads / key.size(1),
              .queries = query.size(2),
              .keys = key.size(2),
              .depth = key.size(3),
              .value_depth = value.size(3),
              .scale = static_cast<float>(
                  arguments[5].toOptional<double>().value_or(1 / std::sqrt(key.size(3)))),
              .is_causal = arguments[4].toBool(),
              .query = heads_of(query, floats_of(query)),
              .key = heads_of(key, floats_of(key)),
              .value = heads_of(value, floats_of(value))};
  if (!arguments[3].isNone()) {
    const at::Tensor& given = arguments[3].toTensor();
    const std::array sizes{a.batch, heads, a.queries, a.keys};
    if (a.is_causal || !(is_readable(given) || is_readable(given, at::kBool)) || given.dim() < 2 ||
        !at::is_expandable_to(given.sizes(), sizes))
      return {};
    const at::Tensor mask = given.expand(sizes);
    if (mask.stride(3) != 1 && a.keys > 1) return {};
    if (mask.is_floating_point()) {
      a.added = heads_of(mask, floats_of(mask));
    } else {
      a.allowed = heads_of(mask, static_cast<const uint8_t*>(mask.const_data_ptr()));
    }
  }
  // By position and then by head, so that joining the heads copies nothing.
  const int64_t width = heads * a.value_depth;
  at::Tensor result = new_activation({a.batch, heads, a.queries, a.value_depth},
                                     {a.queries * width, a.value_depth, width, 1});
  a.out = heads_of(result, result.mutable_data_ptr<float>());
  if (const RealTokens* tokens = RealTokens::current_for(TokenUse::Attends))
    a.starts = tokens->starts().data();
  present_kernels()->attention(a);
  return result;
}

c10::IValue fused_max_pool(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::DimVector taps = arguments[1].toDimVector();
  if (!is_channels_last_image(input) || taps.size() != 2) return {};
  auto w = windows_on(input, taps, arguments.subspan(2, 3));
  if (!w || 2 * w->y.padding > w->y.taps || 2 * w->x.padding > w->x.taps) return {};
  w->data = floats_of(input);
  at::Tensor result = new_activation({w->images, w->channels, w->y.output, w->x.output}, 1);
  present_kernels()->max_pool(*w, result.mutable_data_ptr<float>());
  return result;
}

c10::IValue fused_mean_pool(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  if (!is_channels_last_image(input)) return {};
  const Windows w{floats_of(input), input.size(0), input.size(1), {input.size(2)}, {input.size(3)}};
  at::DimVector sizes{w.images, w.channels};
  if (arguments[1].toBool()) sizes.append(2, 1);
  at::Tensor result = new_activation(sizes);
  present_kernels()->mean_pool(w, result.mutable_data_ptr<float>());
  return result;
}

c10::IValue fused_chain(Arguments arguments) {
  c10::SmallVector<at::Tensor, kMostChainInputs> inputs;
  at::DimVector sizes;
  for (const c10::IValue& input : arguments[0].toListRef()) {
    if (!is_readable(input.toTensor())) return {};
    sizes = at::infer_size_dimvector(sizes, inputs.emplace_back(input.toTensor()).sizes());
  }
  const ChainSteps steps = chain_steps(arguments);
  if (steps.empty()) return {};
  const auto* const whole = std::ranges::find(inputs, at::IntArrayRef(sizes), &at::Tensor::sizes);
  at::Tensor result = whole == inputs.end() ? new_activation(sizes)
                      : whole->is_non_overlapping_and_dense()
                          ? new_activation(sizes, whole->strides())
                          : new_activation(sizes, at::infer_dense_strides(sizes, whole->strides()));
  compute_chain({steps.data(), steps.size()}, inputs, result);
  return result;
}

c10::IValue trained_chain(Arguments arguments) {
  const std::vector<at::Tensor> inputs = arguments[0].toTensorVector();
  const ChainSteps steps = chain_steps(arguments);
  if (steps.empty() || !suit_training_kernels(inputs) ||
      !std::ranges::all_of(
          steps, [](const ChainStep& step) { return is_smooth(step.activation.function); }))
    return {};
  return differentiable_chain({steps.data(), steps.size()}, inputs);
}

}  // namespace torchrig::detail
