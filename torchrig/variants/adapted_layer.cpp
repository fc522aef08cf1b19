#include "torchrig/variants/adapted_layer.h"

#include <algorithm>
#include <limits>

#include <ATen/ATen.h>

#include "torchrig/cpu/activation_memory.h"
#include "torchrig/inference/compilation.h"

namespace torchrig::detail {

at::Tensor rows_of_group(const Changes& changes, const at::Tensor& tensor, size_t group) {
  if (changes.groups() == 1) return tensor;
  const Range rows = changes.rows_in(tensor, group);
  return tensor.slice(0, rows.begin, rows.end);
}

at::Tensor with_low_rank(const WeightChange& change, const at::Tensor& result,
                         const at::Tensor& middle) {
  const at::Tensor sum = result + at::matmul(middle, change.up);
  return (change.factors.defined() ? sum * change.factors : sum).to(result.scalar_type());
}

AdaptedLayer::AdaptedLayer(const Changes& changes, const at::Tensor& weight, bool is_transposed,
                           const at::Tensor& bias)
    : changes_(changes) {
  const auto changed = [&](const at::Tensor& tensor) {
    const std::optional<Changes::View> view = changes.find(tensor);
    return view && !view->changes(ChangeScope::Others).empty() ? view : std::nullopt;
  };
  const std::optional<Changes::View> of_weight = changed(weight);
  const std::optional<Changes::View> of_bias = changed(bias);
  if (!of_weight && !of_bias) return;
  groups_.resize(changes.groups());
  for (size_t i = 0; of_weight && i < groups_.size(); ++i) {
    const WeightChange& change = of_weight->changes(ChangeScope::Others)[i];
    const bool has_columns = is_transposed != of_weight->is_transposed;
    // Where the weight is used the other way round, the update is no product with the input.
    const bool merges = change.down.defined() && change.is_transposed != has_columns;
    const at::Tensor own = merges ? change.merged_with(of_weight->target->base) : change.value;
    if (own.defined()) groups_[i].weight = has_columns ? own.t() : own;
    if (change.down.defined() && !merges) groups_[i].low_rank = &change;
  }
  needs_product_ =
      std::ranges::any_of(groups_, [](const Group& group) { return !group.weight.defined(); });
  adds_bias_ =
      of_bias || std::ranges::any_of(groups_, [](const Group& group) {
        const WeightChange* change = group.low_rank;
        return group.weight.defined() ||
               (change != nullptr && (change->factors.defined() || change->bias.defined()));
      });
  if (adds_bias_) choose_biases(bias, of_bias);
}

void AdaptedLayer::choose_biases(const at::Tensor& bias, const std::optional<Changes::View>& view) {
  // Made by an operator, so that a pool or a fully sharded model brings it in for the kernel.
  const at::Tensor of_base = bias.defined() ? bias.clone() : bias;
  for (size_t i = 0; i < groups_.size(); ++i) {
    Group& group = groups_[i];
    if (view) group.bias = view->changes(ChangeScope::Others)[i].value;
    if (!group.bias.defined()) group.bias = of_base;
    if (group.low_rank != nullptr && group.low_rank->bias.defined())
      group.bias = group.bias.defined() ? group.bias + group.low_rank->bias : group.low_rank->bias;
  }
}

bool AdaptedLayer::finish_in_place(const at::Tensor& input, const at::Tensor& product) const {
  if (!product.defined() || !may_use_fused_operators() || !is_readable(input) ||
      !is_readable(product) || !product.is_contiguous() || input.dim() < 2)
    return false;
  const int64_t columns = product.size(-1);
  bool fits = true;
  const auto floats = [&](const at::Tensor& tensor, int64_t last_size) -> const float* {
    if (!tensor.defined()) return nullptr;
    fits = fits && is_readable(tensor) && tensor.is_contiguous() && tensor.dim() > 0 &&
           tensor.size(-1) == last_size;
    return fits ? tensor.const_data_ptr<float>() : nullptr;
  };
  const int64_t count = product.numel() / columns;
  const int64_t inner = count / product.size(0);
  std::vector<LowRankRows> updates;
  for (size_t i = 0; i < groups_.size(); ++i) {
    const auto& [weight, change, bias] = groups_[i];
    if (weight.defined() || (bias.defined() && bias.dim() != 1)) return false;
    if (change == nullptr && !bias.defined()) continue;
    const Range rows = changes_.rows_in(input, i);
    LowRankRows& update = updates.emplace_back(Range{rows.begin * inner, rows.end * inner});
    update.shift = floats(bias, columns);
    if (change == nullptr) continue;
    update.rank = change->down.size(0);
    update.down = floats(change->down, input.size(-1));
    update.up = floats(change->up, columns);
    update.scale = floats(change->factors, columns);
  }
  if (!fits) return false;
  const at::Tensor rows = laid_out(input);
  present_kernels()->add_low_rank(
      {rows.const_data_ptr<float>(), count, input.size(-1), input.size(-1)}, updates,
      {.data = product.mutable_data_ptr<float>(), .columns = columns});
  return true;
}

at::Tensor AdaptedLayer::finish(const at::Tensor& input, const at::Tensor& product) const {
  if (finish_in_place(input, product)) return product;
  std::vector<at::Tensor> parts;
  int64_t columns = 0;
  for (size_t i = 0; i < groups_.size(); ++i) {
    const auto& [weight, change, bias] = groups_[i];
    const at::Tensor x = rows_of_group(changes_, input, i);
    at::Tensor y = weight.defined() ? at::linear(x, weight.to(x.scalar_type()))
                                    : rows_of_group(changes_, product, i);
    if (change != nullptr)
      y = with_low_rank(*change, y, at::linear(x.to(change->down.scalar_type()), change->down));
    parts.push_back(bias.defined() ? (y + bias).to(y.scalar_type()) : y);
    columns = std::max(columns, y.size(-1));
  }
  for (at::Tensor& part : parts) {
    if (part.size(-1) < columns)
      part = at::constant_pad_nd(part, {0, columns - part.size(-1)},
                                 -std::numeric_limits<double>::infinity());
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

}  // namespace torchrig::detail
