#include "torchrig/parallel/device_batch_norm.h"

#include "torchrig/comm/differentiable.h"

// The passes over the activation are ATen's. Its own way to combine the ranks' statistics divides
// by zero where a batch is empty, and Python waits for the device to leave those out, so that step
// is written out here, in float64.
namespace torchrig::detail {
namespace {

// The kernel gives only 1 / sqrt(variance + eps). With this eps, the variance comes back unharmed.
constexpr double kNegligibleEps = 1e-30;

// A rank's message is its means, its inverse standard deviations, and its count.
at::Tensor message_of_no_rows(int64_t channels, at::Device device) {
  const auto options = at::dtype(at::kDouble).device(device);
  return at::cat({at::ones({2 * channels}, options), at::zeros({1}, options)});
}

at::Tensor message_of(const at::Tensor& x) {
  if (x.numel() == 0) return message_of_no_rows(x.size(1), x.device());
  const auto [mean, inverse_std] = at::batch_norm_stats(x, kNegligibleEps);
  return at::cat({at::cat({mean, inverse_std}).to(at::kDouble),
                  at::full({1}, x.numel() / x.size(1), x.options().dtype(at::kDouble))});
}

void move_towards(const at::Tensor& running, const at::Tensor& value, const at::Tensor& rate) {
  // Like the stock kernel, this leaves the version alone: an earlier graph may have saved it.
  if (running.defined()) running.variable_data().addcmul_(value - running, rate);
}

// The kernels take weights in the dtype of the statistics, whatever the input's is.
at::Tensor like_statistics(const at::Tensor& vector, const at::Tensor& mean, double otherwise) {
  return vector.defined() ? vector.to(mean.scalar_type()).contiguous()
                          : at::full_like(mean, otherwise);
}

struct DeviceBatchNorm : torch::autograd::Function<DeviceBatchNorm> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const BatchNormArguments* arguments, Team* team) {
    save_team(*context, *team);
    const at::Tensor x = input.contiguous(input.suggest_memory_format());
    const int64_t channels = x.size(1);
    announce(*team, Announcement::kDeviceBatchNormForward, channels);
    const auto all = team->all_gather(kBatchNormForwardCall, message_of(x)).split(channels, 1);
    const auto& [means, inverse_stds, counts] = std::tie(all[0], all[1], all[2]);
    const at::Tensor count = counts.sum();
    const at::Tensor fractions = counts / count.clamp_min(1);
    const at::Tensor wide_mean = (fractions * means).sum(0);
    const at::Tensor variance =
        (fractions * (inverse_stds.pow(-2) + (means - wide_mean).square())).sum(0);
    const at::Tensor rate = count.sign() * arguments->momentum;
    move_towards(arguments->running_mean, wide_mean, rate);
    move_towards(arguments->running_var, variance * (count / (count - 1).clamp_min(1)), rate);

    const at::ScalarType dtype = at::promote_types(x.scalar_type(), at::kFloat);
    const at::Tensor mean = wide_mean.to(dtype);
    const at::Tensor inverse_std = (variance + arguments->eps).rsqrt().to(dtype);
    context->save_for_backward({input, weight.value_or(at::Tensor())});
    context->saved_data["statistics"] =
        std::tuple(mean, inverse_std, counts.flatten().to(at::kInt));
    context->saved_data["settings"] = std::tuple(arguments->eps, bias.has_value());
    if (x.numel() == 0) return at::empty_like(x);
    return at::batch_norm_elemt(x, like_statistics(arguments->weight, mean, 1),
                                like_statistics(arguments->bias, mean, 0), mean, inverse_std,
                                arguments->eps);
  }

  static torch::autograd::variable_list backward(Context* context,
                                                 const torch::autograd::variable_list& outputs) {
    const auto saved = context->get_saved_variables();
    const auto& [input, weight] = std::tie(saved[0], saved[1]);
    const auto [mean, inverse_std, counts] =
        context->saved_data["statistics"].to<std::tuple<at::Tensor, at::Tensor, at::Tensor>>();
    const auto [eps, has_bias] = context->saved_data["settings"].to<std::tuple<double, bool>>();
    torch::autograd::variable_list gradients(3);
    if (at::GradMode::is_enabled()) {
      gradients = batch_norm_gradients_with_graph(*saved_team(*context), input, weight,
                                                  counts.sum().clamp_min(1), eps, outputs[0]);
    } else {
      const at::Tensor x = input.contiguous(input.suggest_memory_format());
      const at::Tensor dy = outputs[0].contiguous(input.suggest_memory_format());
      const at::Tensor gain = like_statistics(weight, mean, 1);
      at::Tensor sums;
      if (x.numel() == 0) {
        sums = at::zeros({2, x.size(1)}, mean.options());
        gradients = {at::empty_like(x), at::zeros_like(mean), at::zeros_like(mean)};
      } else {
        const auto [of_dy, of_products, of_weight, of_bias] =
            at::batch_norm_backward_reduce(dy, x, mean, inverse_std, gain, true, true, true);
        sums = at::stack({of_dy, of_products});
        gradients = {{}, of_weight, of_bias};
      }
      if (context->needs_input_grad(0)) {
        const auto team = saved_team(*context);
        announce(*team, Announcement::kDeviceBatchNormBackward, x.size(1));
        const at::Tensor wire = sums.to(at::kDouble);
        team->all_reduce(kBatchNormBackwardCall, wire, Reduce::Sum);
        sums = wire.to(mean.scalar_type());
        if (x.numel() > 0) {
          gradients[0] = at::batch_norm_backward_elemt(dy, x, mean, inverse_std, gain, sums[0],
                                                       sums[1], counts);
        }
      }
    }
    if (!weight.defined()) gradients[1].reset();
    if (!has_bias) gradients[2].reset();
    gradients.resize(5);
    return gradients;
  }
};

}  // namespace

at::Tensor device_batch_norm(Team& team, const BatchNormArguments& arguments) {
  return DeviceBatchNorm::apply(arguments.input, if_defined(arguments.weight),
                                if_defined(arguments.bias), &arguments, &team);
}

void shadow_device_batch_norm(Team& team, const Announcement& announcement) {
  const int64_t channels = announcement.subject;
  const at::Device device = team.job().device;
  if (announcement.kind == Announcement::kDeviceBatchNormForward) {
    team.all_gather(kBatchNormForwardCall, message_of_no_rows(channels, device));
  } else {
    team.all_reduce(kBatchNormBackwardCall,
                    at::zeros({2 * channels}, at::dtype(at::kDouble).device(device)), Reduce::Sum);
  }
}

}  // namespace torchrig::detail
