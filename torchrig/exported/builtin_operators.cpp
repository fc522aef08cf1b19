#include "torchrig/exported/builtin_operators.h"

#include <ATen/ATen.h>

#include "torchrig/graph/operators.h"
#include "torchrig/module/losses.h"

namespace torchrig::detail {
namespace {

using MaybeTensor = const std::optional<at::Tensor>&;

at::Tensor linear_loss(const at::Tensor& input, const at::Tensor& linear_weight,
                       const at::Tensor& target, MaybeTensor bias, MaybeTensor weight,
                       at::Reduction::Reduction reduction, int64_t ignore_index,
                       double label_smoothing, at::ScalarType sums) {
  if (!weight && reduction != at::Reduction::None && sums == at::kFloat &&
      target.scalar_type() == at::kLong) {
    return linear_cross_entropy(
               input, linear_weight, target,
               {bias.value_or(at::Tensor()), reduction, ignore_index, label_smoothing})
        .to(input.scalar_type());
  }
  const at::Tensor logits = at::linear(input, linear_weight, bias).to(sums);
  return at::cross_entropy_loss(logits, target,
                                weight ? std::optional(weight->to(sums)) : std::nullopt, reduction,
                                ignore_index, label_smoothing)
      .to(input.scalar_type());
}

void define_losses(torch::Library& library) {
  library.def(
      "_linear_cross_entropy_batch_chunked(Tensor input, Tensor linear_weight, Tensor target, "
      "Tensor? linear_bias, Tensor? weight, str reduction, int ignore_index, float "
      "label_smoothing, "
      "int batch_chunk_size, str acc_policy, ScalarType acc_dtype, bool allow_retain_graph, "
      "bool compute_input_grad, bool compute_linear_weight_grad, bool compute_linear_bias_grad) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      [](const at::Tensor& input, const at::Tensor& linear_weight, const at::Tensor& target,
         MaybeTensor bias, MaybeTensor weight, const std::string& reduction, int64_t ignore_index,
         double label_smoothing, int64_t, const std::string&, at::ScalarType sums, bool, bool, bool,
         bool) {
        // The others are gradients, for the original's backward.
        const at::Tensor none = input.new_empty({0});
        return std::tuple(linear_loss(input, linear_weight, target, bias, weight,
                                      reduction == "sum" ? at::Reduction::Sum : at::Reduction::Mean,
                                      ignore_index, label_smoothing, sums),
                          none, none, none);
      });
  library.def(
      "_linear_cross_entropy_batch_chunked_no_reduction(Tensor input, Tensor linear_weight, "
      "Tensor target, Tensor? linear_bias, Tensor? weight, int ignore_index, int batch_chunk_size, "
      "str acc_policy, ScalarType acc_dtype) -> Tensor",
      [](const at::Tensor& input, const at::Tensor& linear_weight, const at::Tensor& target,
         MaybeTensor bias, MaybeTensor weight, int64_t ignore_index, int64_t, const std::string&,
         at::ScalarType sums) {
        return linear_loss(input, linear_weight, target, bias, weight, at::Reduction::None,
                           ignore_index, 0, sums);
      });
}

void define_builtin_operators(torch::Library& library) {
  define_losses(library);
  define_quantized_operators(library);
  define_detection_operators(library);
}

}  // namespace

std::optional<c10::OperatorHandle> builtin_operator(const c10::OperatorName& original) {
  const size_t colon = original.name.find(':');
  if (colon == std::string::npos ||
      !has_word("quantized_decomposed torch_nn torchvision", original.name.substr(0, colon)))
    return std::nullopt;
  static std::once_flag defined;
  std::call_once(defined, define_own_operators, "torchrig::nms", define_builtin_operators);
  return c10::Dispatcher::singleton().findSchema(
      {"torchrig" + original.name.substr(colon), original.overload_name});
}

}  // namespace torchrig::detail
