#include "torchrig/inference/fused_operators.h"

#include <torch/library.h>

#include "torchrig/graph/operators.h"
#include "torchrig/inference/fused_calls.h"
#include "torchrig/inference/quantization.h"

namespace torchrig::detail {
namespace {

template <c10::IValue (*Run)(Arguments)>
void run_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  c10::IValue result = Run(std::span(*stack).last(count));
  torch::jit::drop(*stack, count);
  stack->push_back(std::move(result));
}

template <c10::IValue (*Run)(Arguments)>
void define_fused(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_boxed<Run>>());
}

void define_fused_operators(torch::Library& library) {
  // As Epilogue reads them.
  const std::string epilogue =
      "Tensor? bias=None, Tensor? residual=None, str activation='identity', float a=0.0, "
      "float b=0.0, bool adds_residual_last=False, Tensor? norm_weight=None, "
      "Tensor? norm_bias=None, Tensor? mean=None, Tensor? variance=None, float eps=0.0) -> Tensor?";
  define_fused<fused_linear>(
      library,
      "fused_linear(Tensor input, Tensor weight, Tensor? scales, bool is_transposed, " + epilogue);
  define_fused<fused_convolution>(library,
                                  "fused_convolution(Tensor input, Tensor weight, int[] stride, "
                                  "int[] padding, int[] dilation, int groups, " +
                                      epilogue);
  define_fused<fused_batch_norm>(library, "fused_batch_norm(Tensor input, " + epilogue);
  define_fused<joined_linear>(library,
                              "joined_linear(Tensor input, Tensor[] weights, Tensor?[] scales, "
                              "Tensor?[] biases) -> Tensor[]?");
  define_fused<fused_norm>(library,
                           "fused_norm(Tensor input, int size, Tensor? weight, Tensor? bias, "
                           "float eps, bool centres) -> Tensor?");
  define_fused<fused_attention>(
      library,
      "fused_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, "
      "float? scale, bool enable_gqa) -> Tensor?");
  define_fused<fused_max_pool>(library,
                               "fused_max_pool(Tensor input, int[] kernel_size, int[] stride, "
                               "int[] padding, int[] dilation) -> Tensor?");
  define_fused<fused_mean_pool>(library, "fused_mean_pool(Tensor input, bool keepdim) -> Tensor?");
  const std::string chain = "(Tensor[] inputs, int[] steps, float[] constants) -> Tensor?";
  define_fused<fused_chain>(library, "fused_chain" + chain);
  define_fused<trained_chain>(library, "trained_chain" + chain);
  library.def("dequantize_blocks(Tensor weight, Tensor scales) -> Tensor", dequantize_blocks);
}

}  // namespace

Node fused_node(std::string_view name) {
  static std::once_flag defined;
  std::call_once(defined, define_own_operators, "torchrig::fused_linear", define_fused_operators);
  const std::string full = "torchrig::" + std::string(name);
  return operator_node(c10::Dispatcher::singleton().findSchemaOrThrow(full.c_str(), ""));
}

bool is_joined_linear(const c10::OperatorHandle& op) {
  return op.operator_name().name == "torchrig::joined_linear";
}

}  // namespace torchrig::detail
