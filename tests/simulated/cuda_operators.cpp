// Operators that only CUDA has, or that differ there, written in terms of others.

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "tests/simulated/machine.h"

namespace simulated {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

at::DimVector all_but_channels(const Tensor& x) {
  TORCH_CHECK(x.numel() > 0, "CUDA's BatchNorm kernels take no empty batch");
  at::DimVector dimensions{0};
  for (int64_t d = 2; d < x.dim(); ++d) dimensions.push_back(d);
  return dimensions;
}

at::ScalarType statistics_dtype(const Tensor& x) {
  return at::promote_types(x.scalar_type(), at::kFloat);
}

Tensor spread(const Tensor& vector, const Tensor& x) {
  TORCH_CHECK(vector.scalar_type() == statistics_dtype(x) && vector.is_contiguous(),
              "a vector for BatchNorm must be contiguous, in the dtype of the statistics");
  at::DimVector shape(x.dim(), 1);
  shape[1] = x.size(1);
  return vector.view(shape);
}

std::tuple<Tensor, Tensor> batch_norm_stats(const Tensor& x, double eps) {
  const auto [variance, mean] = at::var_mean(x.to(at::kDouble), all_but_channels(x), false);
  return {mean.to(statistics_dtype(x)), (variance.to(statistics_dtype(x)) + eps).rsqrt()};
}

Tensor batch_norm_elemt(const Tensor& x, const Optional& weight, const Optional& bias,
                        const Tensor& mean, const Tensor& inverse_std, double /*eps*/) {
  const Tensor y = (x - spread(mean, x)) * spread(inverse_std, x);
  return (y * spread(weight.value_or(Tensor()), x) + spread(bias.value_or(Tensor()), x))
      .to(x.dtype());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_backward_reduce(
    const Tensor& dy, const Tensor& x, const Tensor& mean, const Tensor& inverse_std,
    const Optional& /*weight*/, bool /*for_input*/, bool /*for_weight*/, bool /*for_bias*/) {
  const Tensor sum = dy.sum(all_but_channels(x), false, mean.scalar_type());
  const Tensor products = (dy * (x - spread(mean, x))).sum(all_but_channels(x));
  return {sum, products, products * inverse_std, sum.clone()};
}

Tensor batch_norm_backward_elemt(const Tensor& dy, const Tensor& x, const Tensor& mean,
                                 const Tensor& inverse_std, const Optional& weight,
                                 const Tensor& sum, const Tensor& products, const Tensor& counts) {
  TORCH_CHECK(counts.scalar_type() == at::kInt && counts.dim() == 1 && counts.is_contiguous(),
              "the counts must be a vector of int32");
  const Tensor slope = spread(products * inverse_std.square(), x);
  const Tensor dx = dy - (spread(sum, x) + (x - spread(mean, x)) * slope) / counts.sum();
  return (dx * spread(inverse_std * weight.value_or(Tensor()), x)).to(x.dtype());
}

// As on CUDA, these two draw alike, and not as bernoulli_() does.
std::tuple<Tensor, Tensor> fused_dropout(const Tensor& x, double kept,
                                         std::optional<at::Generator> generator) {
  const Tensor mask =
      at::rand(x.sizes(), std::move(generator), x.options().dtype(at::kFloat)) > 1 - kept;
  return {x * mask * (1 / kept), mask};
}

std::tuple<Tensor, Tensor> native_dropout(const Tensor& x, double p,
                                          std::optional<bool> /*train*/) {
  return fused_dropout(x, 1 - p, std::nullopt);
}

Tensor masked_scale(const Tensor& x, const Tensor& mask, double scale) {
  return x * mask * scale;
}

// For inference only: the second result is what backward would need.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& of_input, const Tensor& of_state,
                                    const Tensor& state, const Optional& input_bias,
                                    const Optional& state_bias) {
  const auto a = (of_input + input_bias.value_or(Tensor())).chunk(3, 1);
  const auto b = (of_state + state_bias.value_or(Tensor())).chunk(3, 1);
  const Tensor fresh = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh();
  return {fresh + (a[1] + b[1]).sigmoid() * (state - fresh), at::empty({0}, state.options())};
}

// It lets Module::to() use set_data().
bool can_take_data_of(const Tensor& self, const Tensor& from) {
  return self.layout() == from.layout() && !self.is_meta() && !from.is_meta();
}

}  // namespace

void register_cuda_operators() {
  using Key = c10::DispatchKey;
  const auto library = [](const char* space, Key key) {
    return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  static auto& aten = *library("aten", Key::PrivateUse1);
  aten.impl("batch_norm_stats", TORCH_FN(batch_norm_stats));
  aten.impl("batch_norm_elemt", TORCH_FN(batch_norm_elemt));
  aten.impl("batch_norm_backward_reduce", TORCH_FN(batch_norm_backward_reduce));
  aten.impl("batch_norm_backward_elemt", TORCH_FN(batch_norm_backward_elemt));
  aten.impl("_fused_dropout", TORCH_FN(fused_dropout));
  aten.impl("_masked_scale", TORCH_FN(masked_scale));
  aten.impl("native_dropout", TORCH_FN(native_dropout));
  aten.impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));

  static auto& uncast = *library("_", Key::AutocastPrivateUse1);
  uncast.fallback(torch::CppFunction::makeFallthrough());
  // LibTorch's macros want this name.
  static auto& m = *library("aten", Key::AutocastPrivateUse1);
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

}  // namespace simulated
