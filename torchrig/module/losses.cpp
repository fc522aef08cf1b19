#include "torchrig/module/losses.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torchrig/core/text.h"
#include "torchrig/cpu/smooth_chains.h"

namespace torchrig {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The sum of the rows' losses, and if wanted its gradient by the logits.
struct RowLosses {
  at::Tensor sum;
  at::Tensor slopes = {};
};

// The slopes take the place of the logits.
RowLosses losses_in_kernel(const at::Tensor& logits, const at::Tensor& target,
                           const LinearCrossEntropyOptions& options) {
  const at::Tensor targets = target.contiguous();
  for (const int64_t each : std::span(targets.const_data_ptr<int64_t>(), targets.numel())) {
    TORCH_CHECK_INDEX(each == options.ignore_index || (each >= 0 && each < logits.size(1)),
                      "Target ", each, " is out of bounds.");
  }
  const at::Tensor losses = logits.new_empty(logits.size(0));
  detail::present_kernels()->cross_entropy(
      {logits.mutable_data_ptr<float>(), logits.size(0), logits.size(1),
       targets.const_data_ptr<int64_t>(), options.ignore_index,
       static_cast<float>(options.label_smoothing), losses.mutable_data_ptr<float>()});
  return {losses.sum(), logits};
}

RowLosses losses_of(at::Tensor logits, const at::Tensor& target,
                    const LinearCrossEntropyOptions& options, bool wants_slopes) {
  if (detail::suit_training_kernels(logits) && logits.is_contiguous() && target.is_cpu())
    return losses_in_kernel(logits, target, options);
  const at::ScalarType dtype = at::promote_types(logits.scalar_type(), at::kFloat);
  const at::Tensor logs = std::exchange(logits, {}).log_softmax(1, dtype);
  const double smoothing = options.label_smoothing;
  const at::Tensor counts = target.ne(options.ignore_index).unsqueeze(1);
  at::Tensor sum = at::nll_loss(logs, target, {}, at::Reduction::Sum, options.ignore_index);
  if (smoothing > 0)
    sum = (1 - smoothing) * sum - smoothing * logs.mean(1, true).masked_fill_(~counts, 0).sum();
  if (!wants_slopes) return {sum};

  const at::Tensor slopes = logs.exp_().mul_(counts);
  const at::Tensor shares = counts.to(dtype);
  slopes.scatter_add_(1, target.unsqueeze(1) * counts, shares * (smoothing - 1));
  if (smoothing > 0) slopes.sub_(shares, smoothing / static_cast<double>(slopes.size(1)));
  return {sum, slopes};
}

// The sum of the chunks' losses, and its gradients. Those that are not wanted stay undefined.
struct ChunkedLoss {
  void add(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
           const LinearCrossEntropyOptions& options) {
    at::Tensor logits =
        at::linear(input, weight, options.bias.defined() ? options.bias.detach() : options.bias);
    const at::ScalarType product_dtype = logits.scalar_type();
    const bool wants_any = wanted[0] || wanted[1] || wanted[2];
    auto [part, slopes] = losses_of(std::move(logits), target, options, wants_any);
    loss = loss.defined() ? loss + part : part;
    if (!wants_any) return;
    if (wanted[2]) of_bias = of_bias.defined() ? of_bias + slopes.sum(0) : slopes.sum(0);
    slopes = slopes.to(product_dtype);
    if (wanted[0]) of_inputs.push_back(slopes.mm(weight).to(input.scalar_type()));
    if (!wanted[1]) return;
    // Sums of products in half precision are kept in float32.
    if (!of_weight.defined()) {
      of_weight = slopes.t().mm(input).to(loss.scalar_type());
    } else if (of_weight.scalar_type() == product_dtype) {
      of_weight.addmm_(slopes.t(), input);
    } else {
      of_weight.add_(slopes.t().mm(input));
    }
  }

  std::array<bool, 3> wanted;
  at::Tensor loss = {};
  std::vector<at::Tensor> of_inputs = {};
  at::Tensor of_weight = {};
  at::Tensor of_bias = {};
};

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& /*weight*/, const std::optional<at::Tensor>& /*bias*/,
                            ChunkedLoss* sums) {
    context->save_for_backward(
        {sums->wanted[0] ? at::cat(sums->of_inputs).view(input.sizes()) : at::Tensor(),
         sums->of_weight, sums->of_bias});
    return sums->loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    if (at::GradMode::is_enabled())
      detail::fail(
          "linear_cross_entropy() has no gradients of gradients. Use cross_entropy on the logits.");
    variable_list gradients = context->get_saved_variables();
    // The weight's is as large as the weight.
    const bool is_last_use = !torch::autograd::get_current_graph_task_keep_graph();
    for (at::Tensor& each : gradients) {
      if (each.defined()) each = is_last_use ? each.mul_(given[0]) : each * given[0];
    }
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options) {
  if (input.dim() == 0 || weight.dim() != 2 || target.scalar_type() != at::kLong ||
      input.numel() != target.numel() * weight.size(1) || input.size(-1) != weight.size(1)) {
    detail::fail(
        "linear_cross_entropy() needs an input [..., features], a weight [classes, features] ",
        "and an int64 class for each row, but has ", input.sizes(), ", ", weight.sizes(), " and a ",
        target.toString(), target.sizes(), '.');
  }
  if (options.chunk_rows < 1 || !(options.label_smoothing >= 0 && options.label_smoothing <= 1) ||
      (options.reduction != at::Reduction::Mean && options.reduction != at::Reduction::Sum))
    detail::fail(
        "linear_cross_entropy() needs a chunk_rows of 1 or more, a label_smoothing from 0 to 1, "
        "and a reduction of Mean or Sum.");
  // One chunk needs no copy of the weight's gradient.
  if (target.numel() <= options.chunk_rows) {
    const at::Tensor logits = at::linear(input, weight, options.bias).reshape({-1, weight.size(0)});
    return at::cross_entropy_loss(logits.to(at::promote_types(logits.scalar_type(), at::kFloat)),
                                  target.flatten(), {}, options.reduction, options.ignore_index,
                                  options.label_smoothing);
  }
  const auto is_wanted = [](const at::Tensor& tensor) {
    return at::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
  };
  ChunkedLoss sums{{is_wanted(input), is_wanted(weight), is_wanted(options.bias)}};
  {
    const at::NoGradGuard no_grad;
    // Autocast would keep its copy, which has no gradient, for the weight's other uses.
    const at::DeviceType device = weight.device().type();
    const bool casts = weight.scalar_type() == at::kFloat &&
                       at::autocast::is_autocast_available(device) &&
                       at::autocast::is_autocast_enabled(device);
    const at::Tensor factors = casts ? weight.to(at::autocast::get_autocast_dtype(device)) : weight;
    const auto inputs = input.reshape({target.numel(), weight.size(1)}).split(options.chunk_rows);
    const auto targets = target.flatten().split(options.chunk_rows);
    for (size_t i = 0; i < inputs.size(); ++i) sums.add(inputs[i], factors, targets[i], options);
  }
  at::Tensor total = LinearCrossEntropy::apply(
      input, weight, options.bias.defined() ? std::optional(options.bias) : std::nullopt, &sums);
  // With no row that counts, the loss is NaN and its gradients are zero, as in cross_entropy.
  const at::Tensor count = target.ne(options.ignore_index).sum();
  if (options.reduction == at::Reduction::Sum) return total;
  return total / count.clamp_min(1) + at::zeros_like(total).masked_fill_(count == 0, NAN);
}

}  // namespace torchrig
