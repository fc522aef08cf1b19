#include "torchrig/distributed/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torchrig/core/text.h"
#include "torchrig/distributed/channel_math.h"
#include "torchrig/distributed/collectives.h"

namespace torchrig::detail {
namespace {

constexpr const char* kForwardCall = "BatchNorm's forward pass";
constexpr const char* kBackwardCall = "BatchNorm's backward pass";

// An announcement's subject: the channels, and whether the layer is on the job's accelerator.
int64_t subject_of(const at::Tensor& x) {
  return (2 * x.size(1)) + (x.is_cpu() ? 0 : 1);
}

struct JointStatistics {
  at::Tensor count;
  at::Tensor mean;
  at::Tensor squares;  // The sum of squared distances from the mean.
};

// Each rank measures around a value of its own, and the ranks' results are joined through their
// means, so that no large squares cancel.
JointStatistics joint_statistics(Job& job, const at::Tensor& x) {
  const int64_t channels = x.size(1);
  const int64_t count = x.numel() / channels;
  const at::Tensor own = at::zeros({3, channels}, x.options().dtype(at::kDouble));
  if (count > 0) {
    const at::Tensor centre = x.as_strided({channels}, {x.stride(1)}).to(at::kDouble).contiguous();
    const auto sums = channel_sums(x, centre, {}).unbind();
    const at::Tensor offset = sums[0] / count;
    auto rows = own.unbind();
    rows[0].fill_(count);
    at::add_out(rows[1], centre, offset);
    at::addcmul_out(rows[2], sums[1], sums[0], offset, -1);
  }
  job.announce(Announcement::kBatchNormForward, subject_of(x));
  const auto all = job.all_gather(kForwardCall, own).unbind(1);
  const at::Tensor total = all[0].sum(0);
  const at::Tensor mean = (all[0] * all[1]).sum(0).div_(total.clamp_min(1));
  return {total, mean, at::addcmul(all[2], all[0], (all[1] - mean).square_()).sum(0).clamp_min_(0)};
}

void update_running(const BatchNormArguments& arguments, const JointStatistics& joint) {
  if (!arguments.running_mean.defined() && !arguments.running_var.defined()) return;
  const at::Tensor momentum = joint.count.clamp_max(1).mul_(arguments.momentum);  // 0 if all are empty.
  const auto update = [&](const at::Tensor& running, const at::Tensor& value) {
    // Like the stock kernel, this leaves the version alone: an earlier graph may have saved it.
    if (running.defined()) running.variable_data().copy_(at::lerp(running.to(at::kDouble), value, momentum));
  };
  update(arguments.running_mean, joint.mean);
  update(arguments.running_var, joint.squares / (joint.count - 1).clamp_min_(1));
}

// The same gradients from differentiable operations, for a backward pass that builds a graph.
torch::autograd::variable_list gradients_with_graph(const at::Tensor& x, const at::Tensor& weight,
                                                    const at::Tensor& count, double eps,
                                                    const at::Tensor& dy) {
  const auto job = job_for_backward();
  const at::DimVector dims = batch_dimensions(x);
  const auto joint_mean = [&](const at::Tensor& t) {
    return per_channel(differentiable_sum(job, t.sum(dims)) / count.to(t.dtype()), x);
  };
  const at::Tensor centred = x - joint_mean(x);
  const at::Tensor inverse_std = (joint_mean(centred.square()) + eps).rsqrt();
  const at::Tensor normal = centred * inverse_std;
  const at::Tensor mean_dy = joint_mean(dy);
  at::Tensor dx = (dy - mean_dy - normal * joint_mean(dy * normal)) * inverse_std;
  if (weight.defined()) dx = dx * per_channel(weight, x);
  return {dx, (dy * normal).sum(dims), dy.sum(dims)};
}

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& x, const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const BatchNormArguments* arguments, Job* job) {
    const JointStatistics joint = joint_statistics(*job, x);
    update_running(*arguments, joint);
    const at::Tensor count = joint.count.clamp_min(1);
    const at::Tensor inverse_std = (joint.squares / count).add_(arguments->eps).rsqrt_();
    context->save_for_backward({x, arguments->weight, joint.mean, inverse_std, count});
    context->saved_data["eps"] = arguments->eps;
    context->saved_data["has_bias"] = bias.has_value();
    return channel_affine(x, joint.mean, weight ? inverse_std * *weight : inverse_std,
                          bias ? bias->to(at::kDouble) : at::zeros_like(joint.mean));
  }

  static torch::autograd::variable_list backward(Context* context,
                                                 const torch::autograd::variable_list& outputs) {
    const auto saved = context->get_saved_variables();
    const auto& [x, weight, mean, inverse_std, count] = std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
    const at::Tensor& dy = outputs[0];
    torch::autograd::variable_list gradients(3);
    if (at::GradMode::is_enabled()) {
      gradients = gradients_with_graph(x, weight, count, context->saved_data["eps"].toDouble(), dy);
    } else {
      const at::Tensor sums = channel_sums(x, mean, dy);
      gradients[1] = sums[1] * inverse_std;
      gradients[2] = sums[0].clone();
      if (context->needs_input_grad(0)) {
        const auto job = job_for_backward();
        job->announce(Announcement::kBatchNormBackward, subject_of(x));
        job->all_reduce(kBackwardCall, sums, Reduce::Sum);
        const at::Tensor gain = weight.defined() ? inverse_std * weight : inverse_std;
        const auto terms = sums.mul_(gain).div_(count).neg_().unbind();
        gradients[0] = channel_affine(x, mean, terms[1] * inverse_std.square(), terms[0], dy, gain);
      }
    }
    if (!weight.defined()) gradients[1].reset();
    if (!context->saved_data["has_bias"].toBool()) gradients[2].reset();
    gradients.resize(5);
    return gradients;
  }
};

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace

at::Tensor sync_batch_norm(Job& job, const BatchNormArguments& arguments) {
  const at::Tensor& x = arguments.input;
  for (const at::Tensor& vector : {arguments.weight, arguments.bias, arguments.running_mean, arguments.running_var}) {
    if (vector.defined() && vector.numel() != x.size(1)) {
      fail("A BatchNorm of ", vector.numel(), " channels got an input of shape ", x.sizes(), '.');
    }
  }
  return SyncBatchNorm::apply(x, if_defined(arguments.weight), if_defined(arguments.bias), &arguments, &job);
}

void shadow_batch_norm(Job& job, const Announcement& announcement) {
  const auto options = at::dtype(at::kDouble).device(announcement.subject % 2 == 0 ? at::kCPU : job.device());
  const int64_t channels = announcement.subject / 2;
  if (announcement.kind == Announcement::kBatchNormForward) {
    job.all_gather(kForwardCall, at::zeros({3, channels}, options));
  } else {
    job.all_reduce(kBackwardCall, at::zeros({2, channels}, options), Reduce::Sum);
  }
}

}  // namespace torchrig::detail
