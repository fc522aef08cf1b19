#include "torchrig/c_api/tensor.h"

#include <ATen/ops/from_blob.h>

#include "torchrig/core/tensors.h"

namespace torchrig::c_api {
namespace {

// By torchrig_dtype.
constexpr std::array kDtypes{at::ScalarType::Undefined,
                             at::kFloat,
                             at::kDouble,
                             at::kHalf,
                             at::kBFloat16,
                             at::kChar,
                             at::kShort,
                             at::kInt,
                             at::kLong,
                             at::kByte,
                             at::kBool,
                             at::kComplexFloat,
                             at::kComplexDouble};
static_assert(kDtypes[TORCHRIG_COMPLEX128] == at::kComplexDouble);

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less before;
  return before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

std::span<const std::byte> reach_of(const at::Tensor& tensor) {
  const auto count = static_cast<size_t>(detail::element_span(tensor.sizes(), tensor.strides()));
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), count * tensor.itemsize()};
}

void require_counts(const int64_t* first, int32_t ndim, const char* name) {
  const auto all = required(first, ndim, name);
  for (int32_t i = 0; i < ndim; ++i) {
    if (all[i] < 0)
      fail(ArgumentName(name, i), " is ", all[i],
           ". Sizes and strides cannot be negative, so copy a reversed array first.");
  }
}

at::Tensor in_c_order(at::Tensor tensor) {
  if (tensor.layout() != at::kStrided) tensor = tensor.to_dense();
  if (tensor.is_conj() || tensor.is_neg()) tensor = tensor.resolve_conj().resolve_neg();
  return tensor.is_contiguous() ? std::move(tensor) : tensor.contiguous();
}

}  // namespace

torchrig_dtype dtype_code(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype);
  return found == kDtypes.end() ? torchrig_dtype{TORCHRIG_OTHER_DTYPE}
                                : static_cast<torchrig_dtype>(found - kDtypes.begin());
}

void check_layout(const void* data, at::ScalarType dtype, int32_t ndim, const int64_t* sizes,
                  const int64_t* strides) {
  constexpr int32_t kMostDimensions = 64;
  if (ndim < 0 || ndim > kMostDimensions)
    fail("`ndim` is ", ndim, ". Give 0 to ", kMostDimensions, '.');
  require_counts(sizes, ndim, "sizes");
  if (strides != nullptr) require_counts(strides, ndim, "strides");
  if (std::count(sizes, sizes + ndim, 0) == 0) required(data, "data");
  const size_t alignment = c10::elementSize(c10::toRealValueType(dtype));
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0)
    fail("`data` is not aligned for ", detail::dtype_name(dtype),
         ". Give an address that is a multiple of ", alignment, '.');
}

void give_tensors(std::span<at::Tensor> tensors, std::span<torchrig_tensor*> places) {
  try {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].defined()) places[i] = new torchrig_tensor(in_c_order(std::move(tensors[i])));
    }
  } catch (...) {
    for (torchrig_tensor*& place : places) delete std::exchange(place, nullptr);
    throw;
  }
}

void give_tensor(at::Tensor tensor, torchrig_tensor*& place) {
  give_tensors({&tensor, 1}, {&place, 1});
}

std::span<torchrig_tensor*> results(torchrig_tensor** places, size_t count, ArgumentName name,
                                    const torchrig_tensor* const* inputs, size_t input_count) {
  const auto all = required(places, count, name);
  if (inputs != nullptr &&
      overlap(std::as_bytes(all), std::as_bytes(std::span(inputs, input_count))))
    fail(name,
         " overlaps `inputs`, whose handles would be lost. Give the results a place of their own.");
  std::ranges::fill(all, nullptr);
  return all;
}

}  // namespace torchrig::c_api

using namespace torchrig::c_api;

torchrig_tensor::torchrig_tensor(at::Tensor given, bool is_weight) : value(std::move(given)) {
  if (is_weight) described = value.detach();
  const at::Tensor& shown = described.defined() ? described : value;
  info = {shown.is_cpu() ? shown.const_data_ptr() : nullptr, dtype_code(shown.scalar_type()),
          static_cast<int32_t>(shown.dim()), shown.sizes().data(), shown.strides().data()};
}

at::Tensor torchrig_tensor::to_keep(at::Device device) const {
  return value.to(device, value.scalar_type(), /*non_blocking=*/false,
                  /*copy=*/!is_read_only());
}

torchrig_status torchrig_tensor_from_memory(void* data, torchrig_dtype dtype, int32_t ndim,
                                            const int64_t* sizes, const int64_t* strides,
                                            torchrig_tensor** tensor) {
  return guarded(__func__, [&] {
    torchrig_tensor*& made = result(tensor, "tensor");
    if (dtype <= 0 || dtype >= std::ssize(kDtypes))
      fail("`dtype` is ", dtype, ". Give a constant such as TORCHRIG_FLOAT32.");
    check_layout(data, kDtypes[dtype], ndim, sizes, strides);
    auto maker = at::for_blob(data, {sizes, static_cast<size_t>(ndim)});
    maker.options(kDtypes[dtype]).target_device(at::kCPU);
    if (strides != nullptr) maker.strides(at::IntArrayRef(strides, ndim));
    made = new torchrig_tensor(maker.make_tensor());
  });
}

torchrig_status torchrig_tensor_describe(const torchrig_tensor* tensor,
                                         const torchrig_tensor_info** info) {
  return guarded(__func__, [&] {
    const torchrig_tensor_info*& found = result(info, "info");
    found = &checked(tensor, "tensor").info;
  });
}

torchrig_status torchrig_tensor_item(const torchrig_tensor* tensor, double* value) {
  return guarded(__func__, [&] {
    double& found = result(value, "value");
    const at::Tensor& own = checked(tensor, "tensor").value;
    if (own.numel() != 1)
      fail("The tensor has the sizes ", own.sizes(),
           ", and so not one element. Read it with torchrig_tensor_copy().");
    found = own.item<double>();
  });
}

torchrig_status torchrig_tensor_copy(torchrig_tensor* to, const torchrig_tensor* from) {
  return guarded(__func__, [&] {
    const at::Tensor& target = checked(to, "to").value;
    const at::Tensor& source = checked(from, "from").value;
    if (target.sizes() != source.sizes())
      fail("`to` has the sizes ", target.sizes(), ", but `from` has ", source.sizes(),
           ". Make them the same.");
    if (!c10::canCast(source.scalar_type(), target.scalar_type()))
      fail("`to` is ", torchrig::detail::dtype_name(target.scalar_type()),
           ", which cannot hold the ", torchrig::detail::dtype_name(source.scalar_type()),
           " of `from`. Give it that dtype.");
    const at::NoGradGuard no_grad;
    // LibTorch sees an overlap only within one storage.
    target.copy_(overlap(reach_of(target), reach_of(source)) ? source.clone() : source);
  });
}

torchrig_status torchrig_tensor_free(torchrig_tensor* tensor) {
  return free_handle(__func__, tensor, "tensor");
}
