#include "torchrig/graph/row_rules.h"

#include <sstream>

namespace torchrig::detail {
namespace {

using MaybeDim = std::optional<int64_t>;

MaybeDim dim_if(bool holds, int64_t dim) {
  return holds ? MaybeDim(dim) : std::nullopt;
}

int64_t length_of(const Operand* list) {
  return list->constant.isList() ? std::ssize(list->constant.toListRef()) : std::ssize(list->items);
}

MaybeDim after_permutation(const Node& node, std::string_view name, const RowOperand& in) {
  if (name == "t" || name == "numpy_T") return in.rank - 1 - in.dim;
  if (name == "permute") {
    const auto order = dimensions_in(node, "dims", in.rank);
    return dim_if(std::ssize(order) == in.rank, std::ranges::find(order, in.dim) - order.begin());
  }
  std::vector<int64_t> pair;
  if (name == "mT") pair = {in.rank - 2, in.rank - 1};
  for (const char* argument : {"dim0", "dim1", "axis0", "axis1"})
    std::ranges::copy(dimensions_in(node, argument, in.rank), std::back_inserter(pair));
  if (pair.size() != 2) return std::nullopt;
  return in.dim == pair[0] ? pair[1] : in.dim == pair[1] ? pair[0] : in.dim;
}

MaybeDim beside_dimensions(const Node& node, const RowOperand& in, int64_t result_rank) {
  const auto dims = dimensions_in(node, node.argument("dims") != nullptr ? "dims" : "dim", in.rank);
  const auto before = std::ranges::count_if(dims, [&](int64_t dim) { return dim < in.dim; });
  return dim_if(!dims.empty() && std::ranges::count(dims, in.dim) == 0 &&
                    has_word("self tensors prepend append", in.argument),
                result_rank == in.rank ? in.dim : in.dim - before);
}

// For the operators whose "dim" counts in the result.
MaybeDim around_dimension(const Node& node, std::string_view name, const RowOperand& in,
                          int64_t result_rank) {
  const auto dims = dimensions_in(node, "dim", result_rank);
  if (dims.empty()) return std::nullopt;
  const int64_t dim = dims[0];
  if (in.argument == "index" && name == "index_select") return dim;
  if (in.argument == "index" && name == "gather") return in.dim;
  if (in.rank < result_rank) return in.dim + (in.dim >= dim ? 1 : 0);
  // All the rows may be replaced, by as many. The caller checks that `src` has them.
  return dim_if(in.dim != dim || name == "slice_scatter", in.dim);
}

MaybeDim after_product(const Node& node, const RowOperand& in, int64_t result_rank) {
  const bool adds = node.argument("alpha") != nullptr;
  if (adds && in.argument == "self") return in.dim + result_rank - in.rank;
  const bool is_left = adds ? in.argument.ends_with('1') : in.argument == "self";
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

MaybeDim after_einsum(const Node& node, const RowOperand& in, int64_t result_rank) {
  const c10::IValue& given = node.argument("equation")->constant;
  std::string equation = given.isString() ? given.toStringRef() : "";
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

MaybeDim after_recurrence(const Node& node, const RowOperand& in, size_t result) {
  const Operand* batch_first = node.argument("batch_first");
  if (batch_first == nullptr) return std::nullopt;
  const int64_t of_sequence = batch_first->is_zero() ? 1 : 0;
  const bool fits =
      in.argument == "input" ? in.dim == of_sequence : in.argument == "hx" && in.dim == 1;
  return dim_if(fits && in.rank == 3, result == 0 ? of_sequence : 1);
}

// How many dimensions at the end of its first argument it works along.
int64_t trailing_dimensions(const Node& node, std::string_view name) {
  if (const Operand* shape = node.argument("normalized_shape")) return length_of(shape);
  if (const Operand* pad = node.argument("pad")) return length_of(pad) / 2;
  if (has_word("linear multinomial", name)) return 1;
  if (has_word("tril triu", name)) return 2;
  if (has_word("pixel_shuffle pixel_unshuffle", name)) return 3;
  // Without a number of classes, it counts them in all rows.
  if (const Operand* classes = node.argument("num_classes"))
    return classes->constant.isInt() && classes->constant.toInt() > 0 ? 0 : INT32_MAX;
  // A slice of the rows that has all of them changes nothing.
  return 0;
}

// Without a batch, a convolution has its channels in front, and a pool may have its own first.
bool has_batch(std::string_view name, int64_t rank) {
  const size_t d = name.find_first_of("123");
  if (name == "im2col") return rank == 4;
  if (d == std::string::npos) return rank > 1;
  return rank >= (name[d] - '0') + (name.starts_with("conv") ? 2 : 1);
}

}  // namespace

std::vector<int64_t> dimensions_in(const Node& node, std::string_view argument, int64_t rank) {
  const Operand* given = node.argument(argument);
  if (given == nullptr || !(given->constant.isInt() || given->constant.isIntList())) return {};
  std::vector<int64_t> all = given->constant.isInt() ? std::vector{given->constant.toInt()}
                                                     : given->constant.toIntVector();
  for (int64_t& dim : all) dim += dim < 0 ? rank : 0;
  return all;
}

std::optional<int64_t> row_dim_of_result(const Node& node, const RowOperand& operand, size_t result,
                                         int64_t result_rank) {
  using enum OperatorTraits::Dims;
  const OperatorTraits traits = traits_of(node);
  const auto& [argument, item, dim, rank] = operand;
  const int64_t broadcast = dim + result_rank - rank;
  const bool is_first = argument == node.op().schema().arguments()[0].name();
  switch (traits.dims) {
    case Pointwise:
      return broadcast;
    case Permute:
      return after_permutation(node, traits.name, operand);
    case AlongDim:
      // As max(a, b) has.
      if (node.argument("other") != nullptr) return broadcast;
      return beside_dimensions(node, operand, result_rank);
    case AroundDim:
      return around_dimension(node, traits.name, operand, result_rank);
    case Trailing:
      return dim_if(is_first && dim < rank - trailing_dimensions(node, traits.name), dim);
    case Batched:
      return dim_if(is_first && dim == 0 && has_batch(traits.name, rank), 0);
    case Cell:
      return dim_if(has_word("input hx", argument) && dim == 0 && rank == 2, 0);
    case Recurrent:
      return after_recurrence(node, operand, result);
    case Product:
      return after_product(node, operand, result_rank);
    case Einsum:
      return after_einsum(node, operand, result_rank);
    case Attention:
      return dim_if(dim < rank - (node.argument("enable_gqa")->is_zero() ? 2 : 3), broadcast);
    case Embedding:
      return dim_if(argument == "indices", dim);
    default:
      return std::nullopt;
  }
}

}  // namespace torchrig::detail
