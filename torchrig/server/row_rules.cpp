#include "torchrig/server/row_rules.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/text.h"
#include "torchrig/exported/operands.h"

namespace torchrig::detail {
namespace {

using MaybeDim = std::optional<int64_t>;

// Beside those that LibTorch tags as pointwise.
constexpr std::string_view kElementWise =
    "__and__ __or__ __xor__ alias clone contiguous copy detach dropout elu expand expand_as "
    "feature_dropout fill floor_divide gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid "
    "masked_fill mish native_dropout relu6 repeat rsub silu softplus to _to_copy type_as where";
// These work along their argument "dim", which they keep or drop.
constexpr std::string_view kAlongDim =
    "all amax amin any argmax argmin cat chunk concat cumsum flip glu linalg_vector_norm "
    "log_softmax _log_softmax logsumexp max mean min norm repeat_interleave select softmax "
    "_softmax sort split split_with_sizes std sum topk unbind var var_mean";
// These take a batch in front of their first argument.
constexpr std::string_view kBatched =
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution "
    "group_norm native_group_norm instance_norm batch_norm _native_batch_norm_legit_no_training "
    "prelu";

MaybeDim dim_if(bool holds, int64_t dim) {
  return holds ? MaybeDim(dim) : std::nullopt;
}

bool is_element_wise(const GraphNode& node) {
  return node.is_among(kElementWise) ||
         std::ranges::any_of(std::array{"", "Tensor"}, [&](const char* overload) {
           const auto op =
               c10::Dispatcher::singleton().findSchema({"aten::" + node.name(), overload});
           return op && op->hasTag(at::Tag::pointwise);
         });
}

MaybeDim after_permutation(const GraphNode& node, const RowOperand& in) {
  if (node.name() == "t") return in.rank - 1 - in.dim;
  if (node.name() == "permute") {
    const auto order = node.dimensions("dims", in.rank);
    return dim_if(std::ssize(order) == in.rank, std::ranges::find(order, in.dim) - order.begin());
  }
  const auto a = node.dimensions("dim0", in.rank);
  const auto b = node.dimensions("dim1", in.rank);
  if (a.empty() || b.empty()) return std::nullopt;
  return in.dim == a[0] ? b[0] : in.dim == b[0] ? a[0] : in.dim;
}

MaybeDim beside_dimensions(const GraphNode& node, const RowOperand& in, int64_t result_rank) {
  const auto dims = node.dimensions(node.name() == "flip" ? "dims" : "dim", in.rank);
  const auto before = std::ranges::count_if(dims, [&](int64_t dim) { return dim < in.dim; });
  return dim_if(!dims.empty() && std::ranges::count(dims, in.dim) == 0 &&
                    has_word("self tensors", in.argument),
                result_rank == in.rank ? in.dim : in.dim - before);
}

// For the operators whose "dim" counts in the result.
MaybeDim around_dimension(const GraphNode& node, const RowOperand& in, int64_t result_rank) {
  const auto dims = node.dimensions("dim", result_rank);
  if (dims.empty()) return std::nullopt;
  const int64_t dim = dims[0];
  if (in.argument == "index") return node.name() == "index_select" ? dim : in.dim;
  if (in.rank < result_rank) return in.dim + (in.dim >= dim ? 1 : 0);
  // All the rows may be replaced, by as many. The caller checks that `src` has them.
  return dim_if(in.dim != dim || node.name() == "slice_scatter", in.dim);
}

MaybeDim after_product(const RowOperand& in, bool is_left, int64_t result_rank) {
  if (in.rank < 2 || in.dim == in.rank - (is_left ? 1 : 2)) return std::nullopt;
  // A vector on the other side takes a dimension away.
  return result_rank < in.rank ? std::min(in.dim, result_rank - 1) : in.dim + result_rank - in.rank;
}

// With a label for each dimension. Those of an ellipsis are numbered from its end.
std::string einsum_labels(std::string term, int64_t rank) {
  if (const size_t at = term.find("..."); at != std::string::npos) {
    std::string labels;
    for (int64_t n = rank + 3 - std::ssize(term); n > 0; --n) labels += static_cast<char>(n);
    term.replace(at, 3, labels);
  }
  return term;
}

MaybeDim after_einsum(const GraphNode& node, const RowOperand& in, int64_t result_rank) {
  std::string equation = node.argument("equation").value("as_string", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  if (arrow == std::string::npos) return std::nullopt;
  std::istringstream terms(equation.substr(0, arrow));
  std::string term;
  for (size_t i = 0; i <= in.item; ++i) std::getline(terms, term, ',');
  const std::string own = einsum_labels(term, in.rank);
  if (std::ssize(own) != in.rank) return std::nullopt;
  const size_t found = einsum_labels(equation.substr(arrow + 2), result_rank).find(own[in.dim]);
  return dim_if(found != std::string::npos && std::ranges::count(own, own[in.dim]) == 1,
                static_cast<int64_t>(found));
}

MaybeDim after_recurrence(const GraphNode& node, const RowOperand& in, size_t result) {
  const int64_t of_sequence = node.argument("batch_first").value("as_bool", false) ? 0 : 1;
  const bool fits =
      in.argument == "input" ? in.dim == of_sequence : in.argument == "hx" && in.dim == 1;
  return dim_if(fits && in.rank == 3 && node.argument("batch_sizes").empty(),
                result == 0 ? of_sequence : 1);
}

// For the operators that have rows only in their first argument: how many dimensions at its end
// they work along.
MaybeDim trailing_dimensions(const GraphNode& node, int64_t rank) {
  if (node.is_among("layer_norm native_layer_norm rms_norm"))
    return std::ssize(node.items("normalized_shape"));
  if (node.is_among("pad constant_pad_nd")) return std::ssize(node.items("pad")) / 2;
  if (node.is_among("tril triu")) return 2;
  if (node.name() == "linear") return 1;
  if (node.name() == "pixel_shuffle") return 3;
  // A slice of the rows that has all of them changes nothing.
  if (node.is_among("slice narrow")) return 0;
  if (node.name() == "one_hot")
    return dim_if(node.argument("num_classes").value("as_int", -1) > 0, 0);
  const bool resizes =
      node.name().find("_pool") != std::string::npos || node.name().starts_with("upsample_");
  return dim_if(node.is_among(kBatched) || (resizes && rank > 2), rank - 1);
}

}  // namespace

bool has_word(std::string_view names, std::string_view name) {
  return concat(' ', names, ' ').find(concat(' ', name, ' ')) != std::string::npos;
}

GraphNode::GraphNode(const Json& node) : node_(node) {
  constexpr std::string_view kAten = "torch.ops.aten.";
  const std::string target = node.at("target");
  if (!target.starts_with(kAten)) return;
  name_ = target.substr(kAten.size(), target.rfind('.') - kAten.size());
  is_in_place_ = name_.ends_with("__") ? name_.starts_with("__i") : name_.ends_with('_');
  if (is_in_place_ && !name_.ends_with("__")) name_.pop_back();
  if (!target.ends_with(".default")) overload_ = target.substr(target.rfind('.') + 1);
}

bool GraphNode::is_among(std::string_view names) const {
  return has_word(names, name_);
}

Json GraphNode::argument(std::string_view name) const {
  for (const Json& input : node_.at("inputs")) {
    if (input.at("name") == name) return input.at("arg");
  }
  return Json::object();
}

std::vector<Json> GraphNode::items(std::string_view name) const {
  return list_items(argument(name)).value_or(std::vector<Json>());
}

std::vector<int64_t> GraphNode::dimensions(const char* name, int64_t rank) const {
  Json given = argument(name);
  if (const auto op = c10::Dispatcher::singleton().findSchema({"aten::" + name_, overload_});
      op && given.empty()) {
    for (const c10::Argument& formal : op->schema().arguments()) {
      const c10::IValue usual = formal.default_value().value_or(c10::IValue());
      if (formal.name() == name && usual.isInt()) given["as_int"] = usual.toInt();
    }
  }
  std::vector<int64_t> all;
  for (const Json& item : list_items(given).value_or(std::vector<Json>(1, given))) {
    if (!item.contains("as_int")) return {};
    const int64_t dim = item.at("as_int");
    all.push_back(dim < 0 ? dim + rank : dim);
  }
  return all;
}

std::optional<int64_t> row_dim_of_result(const GraphNode& node, const RowOperand& operand,
                                         size_t result, int64_t result_rank) {
  const auto& [argument, item, dim, rank] = operand;
  const int64_t broadcast = dim + result_rank - rank;
  if (node.is_among("permute t transpose")) return after_permutation(node, operand);
  if (node.is_among("max min") && !node.argument("other").empty()) return broadcast;
  if (node.is_among(kAlongDim)) return beside_dimensions(node, operand, result_rank);
  if (node.is_among("gather index_select select_scatter slice_scatter stack"))
    return around_dimension(node, operand, result_rank);
  if (node.name() == "embedding") return dim_if(argument == "indices", dim);
  if (node.name() == "einsum") return after_einsum(node, operand, result_rank);
  if (node.is_among("bmm matmul mm"))
    return after_product(operand, argument == "self", result_rank);
  if (node.is_among("addmm baddbmm")) {
    return argument == "self" ? broadcast
                              : after_product(operand, argument.ends_with('1'), result_rank);
  }
  if (node.name() == "scaled_dot_product_attention") {
    const bool groups_heads = node.argument("enable_gqa").value("as_bool", false);
    return dim_if(dim < rank - (groups_heads ? 3 : 2), broadcast);
  }
  if (node.is_among("lstm gru")) return after_recurrence(node, operand, result);
  if (const MaybeDim trailing = trailing_dimensions(node, rank))
    return dim_if(has_word("self input", argument) && dim < rank - *trailing, dim);
  return dim_if(is_element_wise(node), broadcast);
}

}  // namespace torchrig::detail
