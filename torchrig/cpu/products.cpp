#include "torchrig/cpu/products.h"

#include <atomic>

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/library.h>

#include "torchrig/cpu/convolution_gradients.h"

namespace torchrig::detail {
namespace {

std::atomic<ProductKernel> active_kernel = nullptr;
std::atomic<Bounds> active_bounds = Bounds::kZen3;

// A thread takes whole tiles, and enough of them to pay for its start and its own packing.
constexpr int64_t kThreadRows = 48;
constexpr int64_t kThreadColumns = 64;
constexpr int64_t kLeastThreadTerms = 1 << 19;

MatrixView view_of(const at::Tensor& matrix) {
  return {matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)};
}

std::optional<Streamed> choose_for(const at::Tensor& left, const at::Tensor& right) {
  if (left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0)) return std::nullopt;
  return choose_streamed({.rows = left.size(0),
                          .columns = right.size(1),
                          .depth = left.size(1),
                          .right = {nullptr, right.stride(0), right.stride(1)}},
                         active_bounds.load(std::memory_order_relaxed));
}

// Older versions of LibTorch have named tensors.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// Whether it is on the CPU, and has sizes and strides that can be asked for.
bool has_plain_shape(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(c10::DispatchKey::CPU) && !keys.has(c10::DispatchKey::Python);
}

bool has_full_precision(at::Float32Op op) {
  const auto precision = at::globalContext().float32Precision(at::Float32Backend::MKLDNN, op);
  return precision != at::Float32Precision::BF16 && precision != at::Float32Precision::TF32;
}

// beta * addend + alpha * left * right, in any of the operators' forms.
class Call {
 public:
  Call(const at::Tensor& left, const at::Tensor& right) : left_(left), right_(right) {
    if (kernel_ == nullptr || !has_plain_shape(left) || !has_plain_shape(right)) return;
    streamed_ = choose_for(left, right);
    if (streamed_ && !(is_plain_float(left) && is_plain_float(right) && wants_full_precision()))
      streamed_.reset();
  }

  Call(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
       const at::Scalar& beta, const at::Scalar& alpha)
      : Call(left, right) {
    if (!streamed_) return;
    const auto is_real = [](const at::Scalar& s) { return !s.isComplex() && !s.isSymbolic(); };
    // With an alpha of 0, BLAS does not look at the matrices, and so passes over their NaNs.
    if (!is_plain_float(addend) || !at::is_expandable_to(addend.sizes(), sizes()) ||
        !is_real(beta) || !is_real(alpha) || alpha.toFloat() == 0) {
      streamed_.reset();
      return;
    }
    addend_ = &addend;
    beta_ = beta.toFloat();
    alpha_ = alpha.toFloat();
  }

  // LibTorch runs all the others, and so raises its own errors.
  bool is_ours() const { return streamed_.has_value(); }
  bool is_ours(const at::Tensor& out) const {
    return is_ours() && is_plain_float(out) && out.sizes() == at::IntArrayRef(sizes()) &&
           out.stride(1) == 1 && out.stride(0) >= out.size(1) && !out.is_alias_of(left_) &&
           !out.is_alias_of(right_) &&
           (addend_ == nullptr || out.is_same(*addend_) || !out.is_alias_of(*addend_));
  }

  at::Tensor run() const {
    at::Tensor out = at::detail::empty_cpu(sizes(), at::kFloat);
    return run(out);
  }

  at::Tensor& run(at::Tensor& out) const {
    if (beta_ != 0 && !out.is_same(*addend_)) out.copy_(*addend_);
    const Product whole{.rows = left_.size(0),
                        .columns = right_.size(1),
                        .depth = left_.size(1),
                        .left = view_of(left_),
                        .right = view_of(right_),
                        .out = out.mutable_data_ptr<float>(),
                        .out_stride = out.stride(0),
                        .alpha = alpha_,
                        .beta = beta_,
                        .streamed = streamed_.value_or(Streamed::kOut)};
    // Threads that cut rows write to the same cache lines, which a shallow product feels.
    const bool by_rows = whole.streamed == Streamed::kOut &&
                         (whole.rows >= whole.columns || (whole.depth <= 32 && whole.rows >= 384));
    const int64_t length = by_rows ? whole.rows : whole.columns;
    const int64_t unit = by_rows ? kThreadRows : kThreadColumns;
    const int64_t unit_terms = unit * whole.depth * (by_rows ? whole.columns : whole.rows);
    at::parallel_for(
        0, at::divup(length, unit), at::divup(kLeastThreadTerms, unit_terms),
        [&](int64_t begin, int64_t end) {
          const int64_t first = begin * unit;
          kernel_(part_of(whole, by_rows, first, std::min(end * unit, length) - first));
        });
    return out;
  }

 private:
  std::array<int64_t, 2> sizes() const { return {left_.size(0), right_.size(1)}; }

  static Product part_of(Product product, bool by_rows, int64_t first, int64_t count) {
    (by_rows ? product.rows : product.columns) = count;
    product.left = product.left.from(by_rows ? first : 0, 0);
    product.right = product.right.from(0, by_rows ? 0 : first);
    product.out += by_rows ? first * product.out_stride : first;
    return product;
  }

  ProductKernel kernel_ = active_kernel.load(std::memory_order_relaxed);
  const at::Tensor& left_;
  const at::Tensor& right_;
  std::optional<Streamed> streamed_;
  const at::Tensor* addend_ = nullptr;
  float beta_ = 0;
  float alpha_ = 1;
};

at::Tensor fast_mm(c10::DispatchKeySet keys, const at::Tensor& left, const at::Tensor& right) {
  const Call call(left, right);
  return call.is_ours() ? call.run() : at::_ops::mm::redispatch(to_backend(keys), left, right);
}

at::Tensor& fast_mm_out(c10::DispatchKeySet keys, const at::Tensor& left, const at::Tensor& right,
                        at::Tensor& out) {
  const Call call(left, right);
  return call.is_ours(out) ? call.run(out)
                           : at::_ops::mm_out::redispatch(to_backend(keys), left, right, out);
}

at::Tensor fast_addmm(c10::DispatchKeySet keys, const at::Tensor& addend, const at::Tensor& left,
                      const at::Tensor& right, const at::Scalar& beta, const at::Scalar& alpha) {
  const Call call(addend, left, right, beta, alpha);
  if (call.is_ours()) return call.run();
  return at::_ops::addmm::redispatch(to_backend(keys), addend, left, right, beta, alpha);
}

at::Tensor& fast_addmm_out(c10::DispatchKeySet keys, const at::Tensor& addend,
                           const at::Tensor& left, const at::Tensor& right, const at::Scalar& beta,
                           const at::Scalar& alpha, at::Tensor& out) {
  const Call call(addend, left, right, beta, alpha);
  if (call.is_ours(out)) return call.run(out);
  return at::_ops::addmm_out::redispatch(to_backend(keys), addend, left, right, beta, alpha, out);
}

at::Tensor& fast_addmm_in_place(c10::DispatchKeySet keys, at::Tensor& sum, const at::Tensor& left,
                                const at::Tensor& right, const at::Scalar& beta,
                                const at::Scalar& alpha) {
  const Call call(sum, left, right, beta, alpha);
  if (call.is_ours(sum)) return call.run(sum);
  return at::_ops::addmm_::redispatch(to_backend(keys), sum, left, right, beta, alpha);
}

// Only backward is replaced, so that a model's outputs stay LibTorch's.
std::tuple<at::Tensor, at::Tensor, at::Tensor> fast_convolution_backward(
    c10::DispatchKeySet keys, const at::Tensor& gradient, const at::Tensor& input,
    const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef output_padding, c10::SymInt groups, std::array<bool, 3> wanted) {
  const ProductKernel kernel = active_kernel.load(std::memory_order_relaxed);
  const auto are_ones = [](c10::SymIntArrayRef values) {
    return values.size() == 2 && values[0] == 1 && values[1] == 1;
  };
  if (kernel == nullptr || !is_plain_float(gradient) || !is_plain_float(input) ||
      !is_plain_float(weight) || transposed || groups != 1 || !are_ones(stride) ||
      !are_ones(padding) || !are_ones(dilation) ||
      !convolution_gradients_gain(gradient, input, weight, active_bounds) ||
      !has_full_precision(at::Float32Op::CONV)) {
    return at::_ops::convolution_backward::redispatch(
        to_backend(keys), gradient, input, weight, bias_sizes, stride, padding, dilation,
        transposed, output_padding, std::move(groups), wanted);
  }
  const auto format = input.suggest_memory_format() == at::MemoryFormat::ChannelsLast
                          ? at::MemoryFormat::ChannelsLast
                          : weight.suggest_memory_format();
  const auto laid_out = [&](const at::Tensor& t) { return t.defined() ? t.contiguous(format) : t; };
  const auto [of_input, of_weight] =
      convolution_gradients(kernel, gradient, input, weight, wanted[0], wanted[1]);
  return {laid_out(of_input), laid_out(of_weight),
          wanted[2] ? gradient.sum({0, 2, 3}) : at::Tensor()};
}

// BackendSelect is the last stop before the CPU's kernels, and is free for these operators. So
// nothing is overridden, and nothing warns. The dispatcher's tables must not change while other
// threads call, so this happens once, when the library is loaded.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("mm", TORCH_FN(fast_mm));
  library.impl("mm.out", TORCH_FN(fast_mm_out));
  library.impl("addmm", TORCH_FN(fast_addmm));
  library.impl("addmm.out", TORCH_FN(fast_addmm_out));
  library.impl("addmm_", TORCH_FN(fast_addmm_in_place));
  library.impl("convolution_backward", TORCH_FN(fast_convolution_backward));
}

}  // namespace

void use_product_kernel(ProductKernel kernel, Bounds bounds) {
  active_bounds = bounds;
  active_kernel = kernel;
}

bool wants_full_precision() {
  return has_full_precision(at::Float32Op::MATMUL);
}

bool is_plain(const at::Tensor& tensor, at::ScalarType dtype) {
  return has_plain_shape(tensor) && tensor.scalar_type() == dtype && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !at::isTensorSubclassLike(tensor) && !has_names(tensor);
}

}  // namespace torchrig::detail
