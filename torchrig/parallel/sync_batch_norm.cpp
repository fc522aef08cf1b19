#include "torchrig/parallel/sync_batch_norm.h"

#include "torchrig/comm/differentiable.h"
#include "torchrig/core/text.h"
#include "torchrig/parallel/channel_math.h"
#include "torchrig/parallel/device_batch_norm.h"

namespace torchrig::detail {
namespace {

at::Tensor as_tensor(Channels& values) {
  return at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
}

Channels channels_or(const at::Tensor& vector, size_t channels, double otherwise) {
  return vector.defined() ? to_channels(vector) : Channels(channels, otherwise);
}

// Of all ranks' batches together, with the same bits on each.
struct JointStatistics {
  double count = 0;
  Channels mean;
  Channels squares;  // The sums of squared distances from the mean.
};

// A rank's message is its means, its sums of squares around them, and its count.
at::Tensor gather_statistics(Team& team, Channels own) {
  return team.all_gather(kBatchNormForwardCall, as_tensor(own));
}

// Each rank measures around a value of its own, and the ranks' results are combined through their
// means, so that no large squares cancel.
JointStatistics joint_statistics(Team& team, const at::Tensor& x) {
  const int64_t channels = x.size(1);
  const double count = static_cast<double>(x.numel()) / static_cast<double>(channels);
  Channels own(2 * channels);
  if (count > 0) {
    const Channels centre = to_channels(x.as_strided({channels}, {x.stride(1)}));
    own = channel_sums(x, centre, {});
    for (int64_t c = 0; c < channels; ++c) {
      own[channels + c] = std::max(0.0, own[channels + c] - (own[c] * own[c] / count));
      own[c] = centre[c] + (own[c] / count);
    }
  }
  own.push_back(count);
  announce(team, Announcement::kBatchNormForward, channels);
  const at::Tensor all = gather_statistics(team, std::move(own));
  JointStatistics joint{0, Channels(channels), Channels(channels)};
  for (int rank = 0; rank < team.size(); ++rank) {
    const double* row = all.const_data_ptr<double>() + (rank * all.size(1));
    const double added = row[2 * channels];
    if (added == 0) continue;
    const double fraction = added / (joint.count + added);
    for (int64_t c = 0; c < channels; ++c) {
      const double gap = row[c] - joint.mean[c];
      joint.mean[c] += gap * fraction;
      joint.squares[c] += row[channels + c] + (gap * gap * joint.count * fraction);
    }
    joint.count += added;
  }
  return joint;
}

void update_running(const at::Tensor& running, const Channels& values, double divisor,
                    double momentum) {
  if (!running.defined()) return;
  Channels mixed = to_channels(running);
  for (size_t c = 0; c < mixed.size(); ++c)
    mixed[c] = ((1 - momentum) * mixed[c]) + (momentum * values[c] / divisor);
  // Like the stock kernel, this leaves the version alone: an earlier graph may have saved it.
  running.variable_data().copy_(from_channels(mixed, running.options()));
}

// One call of a layer. Backward is collective wherever the input needs a gradient, and may run on
// another thread than forward did.
struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& x,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const BatchNormArguments* arguments, Team* team) {
    save_team(*context, *team);
    const JointStatistics joint = joint_statistics(*team, x);
    if (joint.count > 0) {
      update_running(arguments->running_mean, joint.mean, 1, arguments->momentum);
      update_running(arguments->running_var, joint.squares, std::max(1.0, joint.count - 1),
                     arguments->momentum);
    }
    const size_t channels = joint.mean.size();
    const double count = std::max(1.0, joint.count);
    Channels inverse_std(channels);
    Channels scale = channels_or(arguments->weight, channels, 1);
    for (size_t c = 0; c < channels; ++c) {
      inverse_std[c] = 1 / std::sqrt((joint.squares[c] / count) + arguments->eps);
      scale[c] *= inverse_std[c];
    }
    context->save_for_backward({x, weight.value_or(at::Tensor())});
    context->saved_data["statistics"] = std::tuple(joint.mean, inverse_std, count);
    context->saved_data["settings"] = std::tuple(arguments->eps, bias.has_value());
    return channel_affine(x, joint.mean, scale, channels_or(arguments->bias, channels, 0));
  }

  static torch::autograd::variable_list backward(Context* context,
                                                 const torch::autograd::variable_list& outputs) {
    const auto saved = context->get_saved_variables();
    const auto& [x, weight, dy] = std::tie(saved[0], saved[1], outputs[0]);
    const auto [mean, inverse_std, count] =
        context->saved_data["statistics"].to<std::tuple<Channels, Channels, double>>();
    const auto [eps, has_bias] = context->saved_data["settings"].to<std::tuple<double, bool>>();
    torch::autograd::variable_list gradients(3);
    if (at::GradMode::is_enabled()) {
      gradients = batch_norm_gradients_with_graph(*saved_team(*context), x, weight,
                                                  at::scalar_tensor(count, at::kDouble), eps, dy);
    } else {
      const size_t channels = mean.size();
      Channels sums = channel_sums(x, mean, dy);
      for (size_t c = 0; c < channels; ++c) sums[channels + c] *= inverse_std[c];
      const at::TensorOptions options = (weight.defined() ? weight : x).options();
      gradients[1] = from_channels(std::span(sums).last(channels), options);
      gradients[2] = from_channels(std::span(sums).first(channels), options);
      if (context->needs_input_grad(0)) {
        const auto team = saved_team(*context);
        announce(*team, Announcement::kBatchNormBackward, x.size(1));
        team->all_reduce(kBatchNormBackwardCall, as_tensor(sums), Reduce::Sum);
        Channels gain = channels_or(weight, channels, 1);
        Channels scale(channels);
        Channels shift(channels);
        for (size_t c = 0; c < channels; ++c) {
          gain[c] *= inverse_std[c];
          scale[c] = -gain[c] * inverse_std[c] * sums[channels + c] / count;
          shift[c] = -gain[c] * sums[c] / count;
        }
        gradients[0] = channel_affine(x, mean, scale, std::move(shift), dy, gain);
      }
    }
    if (!weight.defined()) gradients[1].reset();
    if (!has_bias) gradients[2].reset();
    gradients.resize(5);
    return gradients;
  }
};

}  // namespace

std::vector<at::Tensor> batch_norm_gradients_with_graph(Team& team, const at::Tensor& x,
                                                        const at::Tensor& weight,
                                                        const at::Tensor& count, double eps,
                                                        const at::Tensor& dy) {
  const at::DimVector dims = batch_dimensions(x);
  const auto joint_mean = [&](const at::Tensor& t) {
    return per_channel(announced_sum(team, t.sum(dims)) / count, x);
  };
  const at::Tensor centred = x - joint_mean(x);
  const at::Tensor inverse_std = (joint_mean(centred.square()) + eps).rsqrt();
  const at::Tensor normal = centred * inverse_std;
  const at::Tensor mean_dy = joint_mean(dy);
  at::Tensor dx = (dy - mean_dy - normal * joint_mean(dy * normal)) * inverse_std;
  if (weight.defined()) dx = dx * per_channel(weight, x);
  return {dx, (dy * normal).sum(dims), dy.sum(dims)};
}

at::Tensor sync_batch_norm(Team& team, const BatchNormArguments& arguments) {
  const at::Tensor& x = arguments.input;
  for (const at::Tensor& vector :
       {arguments.weight, arguments.bias, arguments.running_mean, arguments.running_var}) {
    if (vector.defined() && vector.sizes() != at::IntArrayRef(x.size(1))) {
      fail("A BatchNorm of ", vector.numel(), " channels got an input of shape ", x.sizes(), '.');
    }
  }
  if (!x.is_cpu()) return device_batch_norm(team, arguments);
  return SyncBatchNorm::apply(x, if_defined(arguments.weight), if_defined(arguments.bias),
                              &arguments, &team);
}

void shadow_batch_norm(Team& team, const Announcement& announcement) {
  if (announcement.kind == Announcement::kBatchNormForward) {
    gather_statistics(team, Channels((2 * announcement.subject) + 1));
  } else if (announcement.kind == Announcement::kBatchNormBackward) {
    team.all_reduce(kBatchNormBackwardCall, at::zeros({2 * announcement.subject}, at::kDouble),
                    Reduce::Sum);
  } else {
    shadow_device_batch_norm(team, announcement);
  }
}

}  // namespace torchrig::detail
