// See Note [Adaptation].

#include "torchrig/variants/adaptation.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/text.h"
#include "torchrig/graph/operators.h"
#include "torchrig/inference/fused_operators.h"
#include "torchrig/inference/quantization.h"
#include "torchrig/variants/adapted_layer.h"

namespace torchrig::detail {
namespace {

thread_local bool is_adapting = false;

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

bool has_target(const Changes& changes, std::span<const c10::IValue> values) {
  return std::ranges::any_of(values, [&](const c10::IValue& value) {
    return value.isTensor()
               ? changes.find(value.toTensor()).has_value()
               : value.isList() && !value.isIntList() && has_target(changes, value.toListRef());
  });
}

// One call of an operator that is given a target.
class AdaptedCall {
 public:
  using Result = std::optional<c10::IValue>;
  using Stack = std::vector<c10::IValue>;

  AdaptedCall(const Changes& changes, const c10::OperatorHandle& op,
              std::span<c10::IValue> arguments)
      : changes_(changes), op_(op), given_(arguments), name_(op.operator_name().name) {}

  Result run() {
    if (const auto view = changes_.find(tensor_in(given_[0]));
        view && given_[0].toTensor().dim() == 2) {
      if (has_word("aten::t aten::numpy_T aten::permute", name_)) return std::nullopt;
      if (has_word("aten::to torchrig::dequantize_blocks", name_)) return converted(*view);
      if (name_ == "aten::embedding" && given_.size() == 5) return looked_up(*view);
    }
    if (!is_changed(given_)) return std::nullopt;
    if (name_ == "torchrig::fused_linear") return fused();
    if (is_joined_linear(op_)) return joined();
    if (Result result = product()) return result;
    if (changes_.groups() == 1) {
      substitute(given_, 0);
      return std::nullopt;
    }
    // It declines, and the nodes that it replaced are adapted. See Note [Fused operators].
    if (name_.starts_with("torchrig::")) return c10::IValue();
    return has_word("aten::add aten::add_", name_) ? with_biases() : row_by_row();
  }

 private:
  Stack copy_of_arguments() const { return {given_.begin(), given_.end()}; }

  static c10::IValue call(const c10::OperatorHandle& op, Stack stack) {
    op.callBoxed(stack);
    return std::move(stack[0]);
  }

  bool is_changed(std::span<const c10::IValue> values) const {
    return std::ranges::any_of(values, [&](const c10::IValue& value) {
      if (value.isList() && !value.isIntList()) return is_changed(value.toListRef());
      const auto view = changes_.find(tensor_in(value));
      return view && !view->changes(ChangeScope::Others).empty();
    });
  }

  // What stands in the variant where `tensor` stands in the base.
  static at::Tensor merged_like(const at::Tensor& tensor, Changes::View view,
                                const WeightChange& change) {
    const at::Tensor merged = change.merged_with(view.target->base);
    const bool is_stored = view.target->base.quantized_along >= 0;
    return (view.is_transposed ? merged.t() : merged)
        .to(is_stored ? merged.scalar_type() : tensor.scalar_type());
  }

  void substitute(std::span<c10::IValue> values, size_t group) const {
    // A variant's memory lasts only as long as the call, so no result may be a view of it.
    const bool copies = std::ranges::any_of(op_.schema().returns(), &c10::Argument::alias_info);
    for (c10::IValue& value : values) {
      if (value.isList() && is_changed({&value, 1})) {
        Stack items = value.toListRef().vec();
        substitute(items, group);
        const c10::impl::GenericList list(value.toList().elementType());
        for (c10::IValue& item : items) list.push_back(std::move(item));
        value = list;
      }
      const auto view = changes_.find(tensor_in(value));
      if (!view || view->changes(ChangeScope::Others).empty()) continue;
      const WeightChange& change = view->changes(ChangeScope::Others)[group];
      if (change.is_empty()) continue;
      const at::Tensor own = merged_like(value.toTensor(), *view, change);
      value = copies ? own.clone() : own;
    }
  }

  c10::IValue converted(Changes::View view) const {
    c10::IValue result = call(op_, copy_of_arguments());
    if (!changes_.find(result.toTensor())) changes_.remember(result.toTensor(), view);
    return result;
  }

  Result looked_up(Changes::View view) const {
    const std::vector<WeightChange>& all = view.changes(ChangeScope::Lookups);
    if (all.empty()) return std::nullopt;
    const at::Tensor& table = given_[0].toTensor();
    const BaseWeight& base = view.target->base;
    std::vector<at::Tensor> parts;
    for (size_t i = 0; i < all.size(); ++i) {
      const WeightChange& change = all[i];
      Stack stack = copy_of_arguments();
      stack[1] = rows_of_group(changes_, given_[1].toTensor(), i);
      const auto rows_in = [&](const at::Tensor& matrix) {
        stack[0] = matrix;
        return call(op_, stack).toTensor();
      };
      if (!change.is_empty() && view.is_transposed) {
        parts.push_back(rows_in(merged_like(table, view, change)));
        continue;
      }
      at::Tensor rows = rows_in(change.value.defined() ? change.value : table);
      // The program's own conversion, which comes next, leaves such rows as they are.
      if (rows.scalar_type() == at::kChar) rows = dequantize_blocks(rows, rows_in(base.scales));
      rows = rows.to(base.quantized_along >= 0 ? base.dtype() : table.scalar_type());
      parts.push_back(change.down.defined() ? with_low_rank(change, rows, rows_in(change.down.t()))
                                            : rows);
    }
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  Result product() const {
    const bool is_linear = name_ == "aten::linear" && given_.size() == 3;
    const bool is_addmm = name_ == "aten::addmm" && given_.size() == 5 &&
                          given_[3].toScalar().equal(1) && given_[4].toScalar().equal(1);
    if (!is_linear && !is_addmm &&
        !(has_word("aten::mm aten::matmul", name_) && given_.size() == 2))
      return std::nullopt;
    const size_t first = is_addmm ? 1 : 0;
    const at::Tensor& input = given_[first].toTensor();
    const at::Tensor& weight = given_[first + 1].toTensor();
    const at::Tensor bias =
        is_linear || is_addmm ? tensor_in(given_[is_addmm ? 0 : 2]) : at::Tensor();
    if (weight.dim() != 2 || is_changed(given_.subspan(first, 1)) ||
        (bias.defined() && bias.dim() != 1))
      return std::nullopt;
    const AdaptedLayer layer(changes_, weight, !is_linear, bias);
    return layer.finish(input, !layer.needs_product()
                                   ? at::Tensor()
                                   : at::linear(input, is_linear ? weight : weight.t(),
                                                layer.needs_bias() ? bias : at::Tensor()));
  }

  // The epilogue follows the updates, as an operator of its own.
  c10::IValue fused() const {
    constexpr size_t kBias = 4;
    static const Node plain = fused_node("fused_linear");
    static const Node finishing = fused_node("fused_batch_norm");
    if (is_changed(given_.first(1)) || is_changed(given_.subspan(kBias + 1))) return {};
    const AdaptedLayer layer(changes_, given_[1].toTensor(), given_[3].toBool(),
                             tensor_in(given_[kBias]));
    Stack stack = copy_of_arguments();
    bool has_epilogue = false;
    for (size_t i = kBias + 1; i < stack.size(); ++i) {
      const c10::IValue& usual = plain.operands[i].constant;
      has_epilogue = has_epilogue || stack[i].isTensor() || (usual.isString() && stack[i] != usual);
      stack[i] = usual;
    }
    if (!layer.needs_bias()) stack[kBias] = {};
    const at::Tensor base = layer.needs_product() ? tensor_in(call(op_, stack)) : at::Tensor();
    if (layer.needs_product() && !base.defined()) return {};
    const at::Tensor result = layer.finish(given_[0].toTensor(), base);
    if (!has_epilogue) return result;
    if (result.numel() == 0) return {};
    stack = {result.reshape({-1, result.size(-1)}), {}};
    stack.insert(stack.end(), given_.begin() + kBias + 1, given_.end());
    if (c10::IValue& residual = stack[2]; residual.isTensor()) {
      if (residual.toTensor().sizes() != result.sizes()) return {};
      residual = residual.toTensor().reshape({-1, result.size(-1)});
    }
    const at::Tensor finished = tensor_in(call(finishing.op(), std::move(stack)));
    return finished.defined() ? c10::IValue(finished.view(result.sizes())) : c10::IValue();
  }

  c10::IValue joined() const {
    if (is_changed(given_.first(1))) return {};
    const auto weights = given_[1].toListRef();
    const c10::impl::GenericList biases = given_[3].toList().copy();
    std::vector<AdaptedLayer> layers;
    for (size_t i = 0; i < weights.size(); ++i) {
      layers.emplace_back(changes_, weights[i].toTensor(), false, tensor_in(biases.get(i)));
      if (layers[i].is_changed() && !layers[i].needs_product()) return {};
      if (!layers[i].needs_bias()) biases.set(i, c10::IValue());
    }
    c10::IValue results = call(op_, {given_[0], given_[1], given_[2], biases});
    for (size_t i = 0; i < layers.size() && !results.isNone(); ++i) {
      if (layers[i].is_changed())
        results.toList().set(
            i, layers[i].finish(given_[0].toTensor(), results.toListRef()[i].toTensor()));
    }
    return results;
  }

  [[noreturn]] void reject_rows() const {
    fail("A variant changes a weight of ", name_,
         ", which cannot give each row its own. Call each variant alone.");
  }

  // LibTorch's own linear layer adds its bias so, after a product with more than two dimensions.
  c10::IValue with_biases() const {
    if (given_.size() != 3 || is_changed(given_.first(1)) || tensor_in(given_[1]).dim() != 1)
      reject_rows();
    const at::Tensor sum =
        name_.ends_with('_') ? given_[0].toTensor() : given_[0].toTensor().clone();
    for (size_t i = 0; i < changes_.groups(); ++i) {
      Stack stack = copy_of_arguments();
      substitute(stack, i);
      const at::Tensor& bias = stack[1].toTensor();
      // A narrower head's rows have been filled up.
      const at::Tensor rows = rows_of_group(changes_, sum, i);
      (bias.numel() > 1 ? rows.slice(-1, 0, bias.numel()) : rows).add_(bias, stack[2].toScalar());
    }
    return sum;
  }

  c10::IValue row_by_row() const {
    if (!has_word("aten::layer_norm aten::rms_norm", name_) || is_changed(given_.first(1)))
      reject_rows();
    std::vector<at::Tensor> parts;
    for (size_t i = 0; i < changes_.groups(); ++i) {
      Stack stack = copy_of_arguments();
      stack[0] = rows_of_group(changes_, given_[0].toTensor(), i);
      substitute(stack, i);
      parts.push_back(call(op_, std::move(stack)).toTensor());
    }
    return at::cat(parts);
  }

  const Changes& changes_;
  const c10::OperatorHandle& op_;
  std::span<c10::IValue> given_;
  const std::string& name_;
};

}  // namespace

std::optional<c10::IValue> adapt(const Changes& changes, const c10::OperatorHandle& op,
                                 std::span<c10::IValue> arguments) {
  if (!has_target(changes, arguments)) return std::nullopt;
  return AdaptedCall(changes, op, arguments).run();
}

void Adaptation::intercept(OperatorCall& call) {
  if (is_adapting || !has_target(changes_, call.arguments())) return call.proceed();
  if (std::ranges::any_of(tensors_written_by(call), [&](const at::Tensor& tensor) {
        return changes_.find(tensor).has_value();
      }))
    fail("The module writes to a tensor that its variant changes. Serve it as a model of its own.");
  std::optional<c10::IValue> result;
  {
    is_adapting = true;
    const AtExit done([] { is_adapting = false; });
    const WithInterception visible;
    result = AdaptedCall(changes_, call.op(), call.arguments()).run();
  }
  result ? call.finish(std::move(*result)) : call.proceed();
}

}  // namespace torchrig::detail
