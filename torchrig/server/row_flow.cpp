#include "torchrig/server/row_flow.h"

#include <map>

#include "torchrig/exported/operands.h"
#include "torchrig/server/row_rules.h"
#include "torchrig/server/symbolic_size.h"

// Note [Rows]
// A tensor either is the same for any batch, or has one dimension of size outer * rows * inner,
// whose middle index tells which row of the inputs each element belongs to. A node passes if every
// operand with rows, by the rule for its place in that operator, gives each result the same layout.
// An operand without rows can meet that dimension only by broadcasting, since no other size equals
// the number of rows. A view's elements belong to the same rows as its base's, so writes pass too,
// unless the rows are one expanded row.
namespace torchrig::detail {
namespace {

// These read no values of their inputs, and give all elements one value.
constexpr std::string_view kBlind =
    "sym_size sym_numel sym_stride _assert_scalar _assert_tensor_metadata new_empty new_full "
    "new_ones new_zeros empty full ones zeros empty_like full_like ones_like zeros_like";
constexpr std::string_view kReshaping =
    "flatten reshape reshape_as squeeze unflatten unsqueeze _unsafe_view view view_as";

struct RowLayout {
  int64_t dim = 0;
  SymbolicSize outer = {};
  /// Whether its values are the rows' numbers, as from arange(len(x)).
  bool is_position = false;

  bool operator==(const RowLayout&) const = default;
};

using SymbolicShape = std::vector<SymbolicSize>;

SymbolicSize product_before(const SymbolicShape& shape, int64_t dim) {
  SymbolicSize product;
  for (int64_t d = 0; d < dim; ++d) product = product.times(shape[d]);
  return product;
}

std::vector<Json> values_in(const Json& argument) {
  return list_items(argument).value_or(std::vector<Json>(1, argument));
}

// Follows the rows through one graph. See Note [Rows].
class RowFlow {
 public:
  /// `rows` is a symbol, such as "Symbol('s7', positive=True, integer=True)".
  RowFlow(const Json& graph, std::string rows)
      : graph_(graph),
        rows_(std::move(rows)),
        symbol_(rows_.substr(0, rows_.find(','))),
        of_the_model_(graph.at("inputs").get<std::vector<Json>>()) {}

  /// Whether it is a constant, or a tensor whose first size, and no other, is the rows.
  bool is_input_with_rows(const Json& value) {
    if (!value.contains("as_tensor")) return value_name(value) == nullptr;
    layouts_[*value_name(value)] = {};
    return has_rows_in_front(value);
  }

  bool has_rows_in_front(const Json& value) const {
    if (!value.contains("as_tensor")) return value_name(value) == nullptr;
    return layout_of(value) == RowLayout() && dim_with_rows(value) == 0 &&
           shape_of(value)[0] == SymbolicSize{1, {rows_}};
  }

  bool follow() {
    return std::ranges::all_of(graph_.at("nodes"), [&](const Json& node) { return follow(node); });
  }

 private:
  struct Source {
    RowOperand operand;
    RowLayout layout;
    SymbolicShape shape;
  };

  bool is_tensor(const Json& value) const {
    return value_name(value) != nullptr && graph_.at("tensor_values").contains(*value_name(value));
  }

  SymbolicShape shape_of(const Json& tensor) const {
    SymbolicShape shape;
    for (const Json& size : graph_.at("tensor_values").at(*value_name(tensor)).at("sizes"))
      shape.push_back(SymbolicSize::of(size));
    return shape;
  }

  bool is_expanded_along(const Json& tensor, int64_t dim) const {
    const Json& strides = graph_.at("tensor_values").at(*value_name(tensor)).at("strides");
    return strides.at(dim).value("as_int", -1) == 0;
  }

  std::optional<RowLayout> layout_of(const Json& value) const {
    const auto found =
        value_name(value) != nullptr ? layouts_.find(*value_name(value)) : layouts_.end();
    return found != layouts_.end() ? std::optional(found->second) : std::nullopt;
  }

  // Of a tensor's shape or a number's value.
  bool depends_on_count(const Json& value) const {
    const std::string* name = value_name(value);
    return name != nullptr &&
           std::ranges::any_of(
               std::array{"tensor_values", "sym_int_values", "sym_float_values", "sym_bool_values"},
               [&](const std::string& table) {
                 if (!graph_.contains(table) || !graph_.at(table).contains(*name)) return false;
                 const Json& entry = graph_.at(table).at(*name);
                 return entry.value("sizes", entry).dump().find(symbol_) != std::string::npos;
               });
  }

  // Empty unless the count is a factor of one size, and is in no other.
  std::optional<int64_t> dim_with_rows(const Json& tensor) const {
    std::vector<int64_t> found;
    const SymbolicShape shape = shape_of(tensor);
    for (int64_t d = 0; d < std::ssize(shape); ++d) {
      for (const std::string& factor : shape[d].factors) {
        if (factor == rows_) found.push_back(d);
        if (factor != rows_ && factor.find(symbol_) != std::string::npos) return std::nullopt;
      }
    }
    return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
  }

  bool follow(const Json& json) {
    const GraphNode node(json);
    const std::string target = json.at("target");
    if (target.find(".higher_order.") != std::string::npos)
      return target.find(".wrap_with_") != std::string::npos && follow_region(json);
    std::vector<Source> sources;
    for (const Json& input : json.at("inputs")) {
      const std::string argument = input.at("name");
      const std::vector<Json> values = values_in(input.at("arg"));
      for (size_t item = 0; item < values.size(); ++item) {
        if (const auto layout = layout_of(values[item])) {
          if (node.is_among(kBlind) || (node.name().ends_with("_as") && argument == "other"))
            continue;
          const SymbolicShape shape = shape_of(values[item]);
          sources.push_back({{argument, item, layout->dim, std::ssize(shape)}, *layout, shape});
        } else if (target.starts_with("torch.ops.") && depends_on_count(values[item]) &&
                   !takes_as_size(node, argument)) {
          return false;
        }
      }
    }
    std::vector<Json> results;
    for (const Json& output : json.at("outputs"))
      std::ranges::copy(values_in(output), std::back_inserter(results));
    if (!sources.empty() && (results.empty() || !has_rows_where_needed(node, sources)))
      return false;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!follow_result(node, sources, results[i], i)) return false;
    }
    return true;
  }

  // The number of rows may be a size, but no value, as in x / len(x).
  static bool takes_as_size(const GraphNode& node, const std::string& argument) {
    if (node.name().empty()) return false;
    return node.name() == "_assert_scalar" || has_word("size shape sizes repeats N", argument) ||
           (node.is_among("arange slice") && argument == "end");
  }

  // These would otherwise treat a row by its place, or by the others.
  bool has_rows_where_needed(const GraphNode& node, const std::vector<Source>& sources) const {
    const RowOperand& first = sources[0].operand;
    const bool is_along_rows = node.dimensions("dim", first.rank) == std::vector{first.dim};
    if (node.name() == "slice_scatter") return !is_along_rows || sources.size() == 2;
    if (node.name() == "gather") return first.argument == "self" || is_along_rows;
    if (node.name() != "batch_norm") return true;
    // In a served model, a layer with running statistics of its own is in eval mode.
    return !node.argument("training").value("as_bool", true) ||
           std::ranges::count(of_the_model_, node.argument("running_mean")) > 0;
  }

  bool follow_result(const GraphNode& node, const std::vector<Source>& sources, const Json& result,
                     size_t index) {
    if (!is_tensor(result)) return sources.empty();
    if (sources.empty() && !depends_on_count(result)) return true;
    const SymbolicShape shape = shape_of(result);
    // A decomposed norm also returns statistics that are empty.
    if (index > 0 && shape == SymbolicShape{{0}}) return true;
    const auto dim = dim_with_rows(result);
    if (!dim || (node.writes() && is_expanded_along(result, *dim))) return false;
    std::optional<RowLayout> layout;
    if (sources.empty()) layout = of_new_rows(node, shape, *dim);
    for (const Source& source : sources) {
      const auto own = of_result(node, source, index, shape, *dim);
      if (!own || layout.value_or(*own) != *own) return false;
      layout = own;
    }
    if (layout) layouts_[*value_name(result)] = *layout;
    return layout.has_value();
  }

  std::optional<RowLayout> of_new_rows(const GraphNode& node, const SymbolicShape& shape,
                                       int64_t dim) const {
    if (node.name() == "arange") {
      const bool counts = shape[0] == SymbolicSize{1, {rows_}} && node.argument("start").empty();
      return counts ? std::optional(RowLayout{.is_position = true}) : std::nullopt;
    }
    if (node.is_among(kBlind)) return RowLayout{dim};
    if (!node.is_among("expand expand_as repeat")) return std::nullopt;
    const SymbolicShape source = shape_of(node.argument("self"));
    const int64_t own = dim - std::ssize(shape) + std::ssize(source);
    return own < 0 || source[own] == SymbolicSize() ? std::optional(RowLayout{dim}) : std::nullopt;
  }

  std::optional<RowLayout> of_result(const GraphNode& node, const Source& source, size_t index,
                                     const SymbolicShape& shape, int64_t dim) const {
    RowLayout layout{dim, source.layout.outer, source.layout.is_position};
    if (node.is_among(kReshaping) && node.argument("dtype").empty()) {
      const auto outer = product_before(source.shape, source.layout.dim)
                             .times(layout.outer)
                             .over(product_before(shape, dim));
      if (!outer || !shape[dim].over(outer->times({1, {rows_}}))) return std::nullopt;
      layout.outer = *outer;
      return layout;
    }
    if (shape[dim] != source.shape[source.layout.dim]) return std::nullopt;
    if (node.name() == "index") {
      layout.is_position = false;
      return after_index(node, source, std::ssize(shape)) == dim ? std::optional(layout)
                                                                 : std::nullopt;
    }
    // Positions may only be arranged, to pick each row's own entries.
    if (layout.is_position && !node.is_among("alias clone contiguous expand slice"))
      return std::nullopt;
    return row_dim_of_result(node, source.operand, index, std::ssize(shape)) == dim
               ? std::optional(layout)
               : std::nullopt;
  }

  std::optional<int64_t> after_index(const GraphNode& node, const Source& source,
                                     int64_t result_rank) const {
    // The archive's numbers for uint8 and bool, which are masks.
    const auto is_mask = [&](const Json& index) {
      const Json& dtype = graph_.at("tensor_values").at(*value_name(index)).at("dtype");
      return dtype == 1 || dtype == 12;
    };
    const std::vector<Json> indices = node.items("indices");
    std::vector<int64_t> indexed;
    for (int64_t d = 0; d < std::ssize(indices); ++d) {
      if (is_tensor(indices[d]) && is_mask(indices[d])) return std::nullopt;
      if (is_tensor(indices[d])) indexed.push_back(d);
    }
    if (indexed.empty()) return std::nullopt;
    // The indices are broadcast to one block of dimensions, which is in front if they lie apart.
    const Json self = node.argument("self");
    const int64_t count = std::ssize(indexed);
    const int64_t block = result_rank - std::ssize(shape_of(self)) + count;
    const int64_t start = indexed.back() - indexed[0] + 1 == count ? indexed[0] : 0;
    const auto in_block = [&](const Json& index, int64_t dim) {
      return start + block - std::ssize(shape_of(index)) + dim;
    };
    const auto& [argument, item, dim, rank] = source.operand;
    if (argument == "indices") {
      const auto of_self = layout_of(self);
      const bool picks_rows = of_self && std::cmp_equal(of_self->dim, item);
      if (source.layout.is_position != picks_rows) return std::nullopt;
      return in_block(indices[item], dim);
    }
    if (source.layout.is_position) return std::nullopt;
    if (std::ranges::count(indexed, dim) > 0) {
      const auto of_index = layout_of(indices[dim]);
      if (!of_index || source.shape[dim] != SymbolicSize{1, {rows_}}) return std::nullopt;
      return in_block(indices[dim], of_index->dim);
    }
    if (dim < start) return dim;
    return dim + block -
           std::ranges::count_if(indexed, [&](int64_t d) { return d < source.operand.dim; });
  }

  // A region of no_grad or autocast, whose graph takes the arguments that follow it.
  bool follow_region(const Json& node) {
    const Json& inputs = node.at("inputs");
    auto next = std::ranges::find_if(
        inputs, [](const Json& input) { return input.at("arg").contains("as_graph"); });
    if (next == inputs.end()) return false;
    const Json& graph = next++->at("arg").at("as_graph").at("graph");
    std::vector<Json> results;
    for (const Json& output : node.at("outputs"))
      std::ranges::copy(values_in(output), std::back_inserter(results));
    if (inputs.end() - next != std::ssize(graph.at("inputs")) ||
        results.size() != graph.at("outputs").size())
      return false;
    RowFlow inner(graph, rows_);
    inner.of_the_model_.clear();
    for (const Json& input : graph.at("inputs")) {
      const Json& given = next++->at("arg");
      if (const auto layout = layout_of(given)) inner.layouts_[*value_name(input)] = *layout;
      if (std::ranges::count(of_the_model_, given) > 0) inner.of_the_model_.push_back(input);
    }
    if (!inner.follow()) return false;
    for (size_t i = 0; i < results.size(); ++i) {
      const auto layout = inner.layout_of(graph.at("outputs")[i]);
      if (layout && is_tensor(results[i])) layouts_[*value_name(results[i])] = *layout;
    }
    return true;
  }

  const Json& graph_;
  std::string rows_;
  std::string symbol_;
  /// The inputs that are the top graph's, and so no temporaries.
  std::vector<Json> of_the_model_;
  std::map<std::string, RowLayout> layouts_;
};

}  // namespace

bool keeps_rows_apart(const Json& program) {
  const Json& graph = program.at("graph_module").at("graph");
  const auto of_user = [&](const char* values, const char* kinds) {
    const Json& specs = program.at("graph_module").at("signature").at(kinds);
    std::vector<Json> ends;
    for (size_t i = 0; i < specs.size(); ++i) {
      if (is_users(specs[i])) ends.push_back(graph.at(values).at(i));
    }
    return ends;
  };
  const std::vector<Json> inputs = of_user("inputs", "input_specs");
  const auto first =
      std::ranges::find_if(inputs, [](const Json& input) { return input.contains("as_tensor"); });
  if (first == inputs.end()) return false;
  const Json& sizes = graph.at("tensor_values").at(*value_name(*first)).at("sizes");
  if (sizes.empty() || !sizes[0].contains("as_expr")) return false;
  const std::string rows = sizes[0].at("as_expr").at("expr_str");
  RowFlow flow(graph, rows);
  return rows.starts_with("Symbol(") &&
         std::ranges::all_of(inputs, [&](const Json& in) { return flow.is_input_with_rows(in); }) &&
         flow.follow() &&
         std::ranges::all_of(of_user("outputs", "output_specs"),
                             [&](const Json& out) { return flow.has_rows_in_front(out); });
}

}  // namespace torchrig::detail
