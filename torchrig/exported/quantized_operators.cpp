#include <ATen/ATen.h>

#include "torchrig/exported/builtin_operators.h"

// PyTorch's quantized_decomposed operators. Each rounds where the original does, so the bits agree.
namespace torchrig::detail {
namespace {

using ScaleAndZero = std::tuple<at::Tensor, at::Tensor>;
using In = const at::Tensor&;
using MaybeIn = const std::optional<at::Tensor>&;
using Dtype = at::ScalarType;
using MaybeDtype = std::optional<at::ScalarType>;

at::Tensor widened(In input) {
  return at::isReducedFloatingType(input.scalar_type()) ? input.to(at::kFloat) : input;
}

// A vector, shaped to broadcast along one dimension of `like`.
at::Tensor along(In vector, int64_t axis, In like) {
  std::vector<int64_t> shape(like.dim(), 1);
  shape[at::maybe_wrap_dim(axis, like.dim())] = -1;
  return vector.reshape(shape);
}

at::Tensor quantize_whole(In input, double scale, int64_t zero, int64_t least, int64_t most,
                          Dtype dtype) {
  return ((widened(input) * (1 / scale)).round() + zero).clamp(least, most).to(dtype);
}

at::Tensor dequantize_whole(In input, double scale, int64_t zero, MaybeDtype result) {
  return (input.to(result.value_or(at::kFloat)) - zero) * scale;
}

at::Tensor levels_by_channel(In input, In scales, In zeros, int64_t axis) {
  return (input * along(scales, axis, input).reciprocal()).round() + along(zeros, axis, input);
}

at::Tensor quantize_rows(In input, In scales, In zeros, int64_t least, int64_t most, Dtype dtype) {
  return ((input * scales.reciprocal()) + zeros).round().clamp(least, most).to(dtype);
}

at::Tensor in_groups(In input, int64_t size) {
  return input.reshape({-1, std::min(size, input.size(-1))});
}

ScaleAndZero as_parameters(In scale, In zero) {
  return {scale.to(at::kDouble), zero.to(at::kLong)};
}

ScaleAndZero parameters_by_token(In input, Dtype /*dtype*/) {
  const at::Tensor low = input.amin(-1, true).clamp_max(0);
  const at::Tensor high = input.amax(-1, true).clamp_min(0);
  const at::Tensor scale = ((high - low) / 255.0).clamp_min(std::numeric_limits<float>::epsilon());
  const at::Tensor from_low = low / scale;
  const at::Tensor from_high = high / scale;
  const at::Tensor zero =
      at::where((from_low - 128) + (from_high + 127) > 0, -128 - from_low, 127 - from_high);
  return as_parameters(scale, zero.clamp(-128, 127).round());
}

void define_by_tensor(torch::Library& library) {
  library.def(
      "quantize_per_tensor(Tensor input, float scale, int zero_point, int quant_min, int "
      "quant_max, "
      "ScalarType dtype) -> Tensor",
      quantize_whole);
  library.def(
      "quantize_per_tensor.tensor(Tensor input, Tensor scale, Tensor zero_point, int quant_min, "
      "int quant_max, ScalarType dtype) -> Tensor",
      [](In input, In scale, In zero, int64_t least, int64_t most, Dtype dtype) {
        return quantize_whole(input, scale.item<double>(), zero.item<int64_t>(), least, most,
                              dtype);
      });
  library.def(
      "quantize_per_tensor.tensor2(Tensor input, Tensor scale, Tensor zero_point, Tensor "
      "quant_min, "
      "Tensor quant_max, ScalarType dtype) -> Tensor",
      [](In input, In scale, In zero, In least, In most, Dtype dtype) {
        return quantize_whole(input, scale.item<double>(), zero.item<int64_t>(),
                              least.item<int64_t>(), most.item<int64_t>(), dtype);
      });
  library.def(
      "dequantize_per_tensor(Tensor input, float scale, int zero_point, int quant_min, int "
      "quant_max, "
      "ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor",
      [](In input, double scale, int64_t zero, int64_t, int64_t, Dtype, MaybeDtype result) {
        return dequantize_whole(input, scale, zero, result);
      });
  library.def(
      "dequantize_per_tensor.tensor(Tensor input, Tensor scale, Tensor zero_point, int quant_min, "
      "int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor",
      [](In input, In scale, In zero, int64_t, int64_t, Dtype, MaybeDtype result) {
        return dequantize_whole(input, scale.item<double>(), zero.item<int64_t>(), result);
      });
  library.def(
      "dequantize_per_tensor.tensor2(Tensor input, Tensor scale, Tensor zero_point, Tensor "
      "quant_min, "
      "Tensor quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor",
      [](In input, In scale, In zero, In, In, Dtype, MaybeDtype result) {
        return dequantize_whole(input, scale.item<double>(), zero.item<int64_t>(), result);
      });
  library.def(
      "choose_qparams.tensor(Tensor input, int quant_min, int quant_max, float eps, ScalarType "
      "dtype) "
      "-> (Tensor, Tensor)",
      [](In input, int64_t least, int64_t most, double eps, Dtype) {
        const at::Tensor low = input.min().clamp_max(0);
        const at::Tensor range = input.max().clamp_min(0) - low;
        const at::Tensor scale =
            widened(range / static_cast<double>(most - least)).clamp_min(eps).reshape(1);
        return as_parameters(scale,
                             (least - (low / scale).round().to(at::kInt)).clamp(least, most));
      });
  library.def(
      "choose_qparams_symmetric.tensor(Tensor input, int quant_min, int quant_max, float eps, "
      "ScalarType dtype) -> (Tensor, Tensor)",
      [](In input, int64_t least, int64_t most, double eps, Dtype dtype) {
        const at::Tensor scale =
            widened(input.abs().max() / (static_cast<double>(most - least) / 2))
                .clamp_min(eps)
                .reshape(1);
        return as_parameters(scale, at::full_like(scale, dtype == at::kByte ? 128 : 0));
      });
}

void define_by_channel(torch::Library& library) {
  library.def(
      "quantize_per_channel(Tensor input, Tensor scales, Tensor zero_points, int axis, int "
      "quant_min, "
      "int quant_max, ScalarType dtype) -> Tensor",
      [](In input, In scales, In zeros, int64_t axis, int64_t least, int64_t most, Dtype dtype) {
        return levels_by_channel(widened(input), scales, zeros, axis).clamp(least, most).to(dtype);
      });
  library.def(
      "dequantize_per_channel(Tensor input, Tensor scales, Tensor? zero_points, int axis, "
      "int quant_min, int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor",
      [](In input, In scales, MaybeIn zeros, int64_t axis, int64_t, int64_t, Dtype,
         MaybeDtype result) {
        const at::Tensor levels = zeros ? input - along(*zeros, axis, input) : input;
        return (levels * along(scales, axis, input)).to(result.value_or(at::kFloat));
      });
  library.def(
      "fake_quant_per_channel(Tensor input, Tensor scales, Tensor zero_points, int axis, "
      "int quant_min, int quant_max) -> Tensor",
      [](In input, In scales, In zeros, int64_t axis, int64_t least, int64_t most) {
        const at::Tensor steps = scales.detach().to(at::kFloat);
        const at::Tensor levels =
            levels_by_channel(input.detach(), steps, zeros.to(at::kInt), axis);
        const at::Tensor kept = levels.clamp(least, most);
        // The gradient passes where nothing was clamped.
        return ((kept - along(zeros.to(at::kInt), axis, input)) * along(steps, axis, input)) +
               at::where(kept == levels, input - input.detach(), 0);
      });
  library.def(
      "quantize_per_channel_group(Tensor input, Tensor scales, Tensor zero_points, int quant_min, "
      "int quant_max, ScalarType dtype, int group_size) -> Tensor",
      [](In input, In scales, In zeros, int64_t least, int64_t most, Dtype dtype, int64_t size) {
        return quantize_rows(in_groups(input, size), scales.reshape({-1, 1}),
                             zeros.reshape({-1, 1}), least, most, dtype)
            .reshape_as(input);
      });
  library.def(
      "dequantize_per_channel_group(Tensor input, Tensor scales, Tensor? zero_points, int "
      "quant_min, "
      "int quant_max, ScalarType dtype, int group_size, ScalarType output_dtype) -> Tensor",
      [](In input, In scales, MaybeIn zeros, int64_t, int64_t, Dtype, int64_t size, Dtype result) {
        const at::Tensor groups = in_groups(input, size);
        const at::Tensor levels = zeros ? groups - zeros->reshape({-1, 1}) : groups;
        return (levels * scales.reshape({-1, 1})).reshape_as(input).to(result);
      });
}

void define_by_token(torch::Library& library) {
  library.def(
      "quantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int quant_min, "
      "int quant_max, ScalarType dtype) -> Tensor",
      quantize_rows);
  library.def(
      "dequantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int quant_min, "
      "int quant_max, ScalarType dtype, ScalarType output_dtype) -> Tensor",
      [](In input, In scales, In zeros, int64_t, int64_t, Dtype, Dtype result) {
        return ((input - zeros) * scales).to(result);
      });
  library.def("choose_qparams_per_token(Tensor input, ScalarType dtype) -> (Tensor, Tensor)",
              [](In input, Dtype) {
                const at::Tensor most = input.abs().amax(-1, true);
                const at::Tensor scales =
                    (most.scalar_type() == at::kHalf ? widened(most) : most).clamp_min(1e-5) / 127;
                return ScaleAndZero(scales, at::zeros_like(scales));
              });
  library.def(
      "choose_qparams_per_token_asymmetric(Tensor input, ScalarType dtype) -> (Tensor, Tensor)",
      parameters_by_token);
  library.def(
      "_choose_qparams_per_token_asymmetric_impl(Tensor input, ScalarType dtype) -> (Tensor, "
      "Tensor)",
      parameters_by_token);
}

}  // namespace

void define_quantized_operators(torch::Library& library) {
  define_by_tensor(library);
  define_by_channel(library);
  define_by_token(library);
  library.def("convert_element_type.no_fuse(Tensor input, ScalarType dtype) -> Tensor",
              [](In input, Dtype dtype) { return input.to(dtype, false, /*copy=*/true); });
}

}  // namespace torchrig::detail
