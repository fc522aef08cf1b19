#include "torchrig/cpu/activation_memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/grad_mode.h>

#include "torchrig/cpu/allocator.h"
#include "torchrig/cpu/processor.h"
#include "torchrig/cpu/products.h"

namespace torchrig::detail {
namespace {

at::DimVector strides_with_inner(at::IntArrayRef sizes, int64_t inner) {
  at::DimVector strides(sizes.size(), 1);
  int64_t next = inner < 0 ? 1 : sizes[inner];
  for (int64_t d = std::ssize(sizes); d-- > 0;) {
    if (d != inner) strides[d] = std::exchange(next, next * sizes[d]);
  }
  return strides;
}

}  // namespace

const LayerKernels* present_kernels() {
  static const auto set = instruction_set();
  static const LayerKernels* const kernels = set ? layer_kernels(*set) : nullptr;
  return kernels;
}

bool is_readable(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() && is_plain(tensor, dtype) && tensor.numel() > 0 &&
         !(tensor.requires_grad() && at::GradMode::is_enabled());
}

at::Tensor new_activation(at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::detail::empty_strided_generic(sizes, strides, &reusing_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), at::kFloat);
}

at::Tensor new_activation(at::IntArrayRef sizes, int64_t inner) {
  return new_activation(sizes, strides_with_inner(sizes, inner));
}

bool is_laid_out(const at::Tensor& tensor, int64_t inner) {
  if (inner < 0) return tensor.is_contiguous();
  const at::DimVector strides = strides_with_inner(tensor.sizes(), inner);
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) != 1 && tensor.stride(d) != strides[d]) return false;
  }
  return true;
}

at::Tensor laid_out(const at::Tensor& tensor, int64_t inner) {
  if (is_laid_out(tensor, inner)) return tensor;
  at::Tensor copy = new_activation(tensor.sizes(), inner);
  compute_chain(std::array{ChainStep()}, tensor, copy);
  return copy;
}

void compute_chain(std::span<const ChainStep> steps, at::TensorList inputs, const at::Tensor& out) {
  const size_t count = inputs.size();
  const int64_t terms = out.numel() * 8 * std::ssize(steps);
  // The pointers and strides are in bytes, with the output's first.
  const auto run_rows = [&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
    constexpr int64_t kSize = sizeof(float);
    const int64_t* const row_strides = strides + count + 1;
    std::array<MatrixView, kMostChainInputs> views;
    for (size_t i = 1; i <= count; ++i)
      views[i - 1] = {reinterpret_cast<float*>(data[i]), row_strides[i] / kSize,
                      strides[i] / kSize};
    present_kernels()->chain({steps, std::span(views).first(count), rows, columns,
                              reinterpret_cast<float*>(data[0]), row_strides[0] / kSize});
  };
  if (std::ranges::all_of(inputs, [&](const at::Tensor& input) {
        return input.sizes() == out.sizes() && input.strides() == out.strides();
      })) {
    return in_parallel(terms, [&](Portion portion) {
      const Range own = portion.of(out.numel(), 16);
      if (own.size() == 0) return;
      std::array<MatrixView, kMostChainInputs> views;
      for (size_t i = 0; i < count; ++i)
        views[i] = {inputs[i].const_data_ptr<float>() + own.begin, 0, 1};
      present_kernels()->chain({steps, std::span(views).first(count), 1, own.size(),
                                out.mutable_data_ptr<float>() + own.begin, 0});
    });
  }
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).resize_outputs(false).add_output(out);
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  const at::TensorIterator iterator = config.build();
  in_parallel(terms, [&](Portion portion) {
    const Range own = portion.of(out.numel());
    iterator.serial_for_each(run_rows, {own.begin, own.end});
  });
}

}  // namespace torchrig::detail
