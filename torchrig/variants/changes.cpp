#include "torchrig/variants/changes.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/cpu/real_tokens.h"
#include "torchrig/inference/quantization.h"

namespace torchrig::detail {
namespace {

// With a row for each output.
at::Tensor merged_rows(const WeightChange& change, const at::Tensor& weight) {
  const at::Tensor rows = change.is_transposed ? weight.t() : weight.flatten(1);
  return at::addmm(rows.to(change.down.scalar_type()), change.up.t(), change.down);
}

}  // namespace

at::ScalarType BaseWeight::dtype() const {
  if (quantized_along < 0) return tensor.scalar_type();
  return scales.defined() ? scales.scalar_type() : at::kFloat;
}

at::Tensor BaseWeight::values() const {
  if (!scales.defined()) return tensor.to(dtype());
  return dequantize_blocks(tensor.transpose(quantized_along, 1), scales)
      .transpose(quantized_along, 1);
}

at::Tensor WeightChange::merged_with(const BaseWeight& base) const {
  at::Tensor weight = value.defined() ? value : base.values();
  if (!down.defined()) return weight;
  if (bias.defined())
    fail(
        "An adapter has \"lora_bias\" for a weight that is used outside a linear layer, where that "
        "bias has no place. Train it without that option.");
  at::Tensor rows = merged_rows(*this, weight);
  if (factors.defined()) rows = rows * factors.unsqueeze(1);
  return (is_transposed ? rows.t().contiguous() : rows.view(weight.sizes())).to(base.dtype());
}

at::Tensor WeightChange::factors_for(const at::Tensor& magnitudes, const BaseWeight& base) const {
  at::Tensor lengths;
  {
    // As in DoRA's paper and in peft, the lengths count as constants.
    const at::NoGradGuard no_grad;
    lengths = at::linalg_vector_norm(merged_rows(*this, value.defined() ? value : base.values()), 2,
                                     at::IntArrayRef{1});
  }
  return magnitudes.flatten() / lengths;
}

Changes::Changes(const std::vector<int64_t>& rows, bool rows_are_proved)
    : starts_{0}, rows_are_proved_(rows_are_proved) {
  std::partial_sum(rows.begin(), rows.end(), std::back_inserter(starts_));
}

void Changes::add(size_t group, const BaseWeight& base, ChangeScope scope,
                  const WeightChange& change) {
  const auto [entry, is_new] =
      targets_.try_emplace(base.tensor.unsafeGetTensorImpl(), Target{base});
  if (is_new) remember(base.tensor, {&entry->second, false});
  for (const ChangeScope each : {ChangeScope::Lookups, ChangeScope::Others}) {
    if (scope != each && scope != ChangeScope::All) continue;
    std::vector<WeightChange>& all = entry->second.by_scope[static_cast<size_t>(each)];
    all.resize(groups());
    at::Tensor value = change.value.defined() ? change.value : all[group].value;
    if (change.down.defined()) all[group] = change;
    all[group].value = std::move(value);
  }
  for (const at::Tensor* part : {&change.down, &change.up, &change.factors, &change.bias}) {
    if (part->defined() && part->requires_grad() && at::GradMode::is_enabled())
      needs_gradient_ = true;
  }
}

Range Changes::rows_in(const at::Tensor& input, size_t group) const {
  const int64_t size = input.dim() > 0 ? input.size(0) : 1;
  const int64_t rows = starts_.back();
  if (groups() == 1) return {0, size};
  if (const RealTokens* tokens = RealTokens::current_for(TokenUse::Packed))
    return {tokens->starts().at(starts_[group]), tokens->starts().at(starts_[group + 1])};
  if (rows_are_proved_ ? size % rows != 0 : (size != rows || input.dim() < 2)) {
    fail("A layer that a variant changes has the input ", input.sizes(),
         ", which does not have the ", rows,
         " rows of the batch along its first dimension. Call each variant alone.");
  }
  return {starts_[group] * (size / rows), starts_[group + 1] * (size / rows)};
}

std::optional<Changes::View> Changes::find(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto [first, last] = known_.equal_range(tensor.storage().unsafeGetStorageImpl());
  bool overlaps = false;
  for (const auto& [storage, known] : std::ranges::subrange(first, last)) {
    const int64_t offset = tensor.storage_offset();
    if (offset == known.offset && tensor.sizes() == known.sizes &&
        tensor.strides() == known.strides)
      return known.view;
    if (offset == known.offset && tensor.dim() == 2 &&
        std::ranges::equal(tensor.sizes(), std::views::reverse(known.sizes)) &&
        std::ranges::equal(tensor.strides(), std::views::reverse(known.strides)))
      return View{known.view.target, !known.view.is_transposed};
    overlaps = overlaps || (!known.view.changes(ChangeScope::Others).empty() &&
                            offset < known.offset + element_span(known.sizes, known.strides) &&
                            known.offset < offset + element_span(tensor.sizes(), tensor.strides()));
  }
  if (overlaps) {
    fail("The module keeps a view ", tensor.sizes(),
         " of a weight that a variant changes, and would read the base's values through it. Have "
         "it take that view in each call.");
  }
  return std::nullopt;
}

void Changes::remember(const at::Tensor& tensor, View view) const {
  const std::scoped_lock lock(mutex_);
  known_.emplace(tensor.storage().unsafeGetStorageImpl(),
                 Known{tensor.storage().getWeakStorageImpl(), tensor.storage_offset(),
                       at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()), view});
}

}  // namespace torchrig::detail
