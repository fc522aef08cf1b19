#include "torchrig/graph/rows.h"

#include <numeric>

#include "torchrig/core/text.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/row_rules.h"

// Note [Rows]
// A tensor either is the same for any batch, or has one dimension of size outer * rows * inner,
// whose middle index tells which row of the inputs each element belongs to. A node passes if every
// operand with rows, by the rule for its place in that operator, gives each result the same layout.
// An operand without rows can meet that dimension only by broadcasting, since no other size equals
// the number of rows. A view's elements belong to the same rows as its base's, so writes pass too,
// unless the rows are one expanded row.
namespace torchrig::detail {
namespace {

struct RowLayout {
  int64_t dim = 0;
  Size outer = 1;
  /// Whether its values are the rows' numbers, as from arange(len(x)).
  bool is_position = false;

  bool operator==(const RowLayout&) const = default;
};

Size product_before(const Shape& shape, int64_t dim) {
  return std::accumulate(shape.begin(), shape.begin() + dim, Size(1), std::multiplies());
}

// Follows the rows through a program. See Note [Rows].
class RowProof {
 public:
  RowProof(Values values, Size rows, const Layers& layers)
      : values_(std::move(values)),
        rows_(std::move(rows)),
        layers_(layers),
        layouts_(values_.size()) {}

  std::string fault_of(const Graph& graph, std::span<const ValueId> batch) {
    for (const ValueId input : batch) {
      layouts_[input] = RowLayout();
      if (!has_rows_in_front(input))
        return concat("another size of the input ", quote(values_[input].name),
                      " follows its first");
    }
    if (const Node* node = first_that_fails(graph)) {
      return concat(name_of(*node), " in ", layers_.describe(node->layer()),
                    traits_of(*node).dims == Dims::Unknown
                        ? " is not known to keep rows apart"
                        : " may read other rows, or their number or their places");
    }
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      if (graph.outputs[i].reads_value() && !has_rows_in_front(graph.outputs[i].value))
        return concat("output ", i, " does not have the rows along its first dimension");
    }
    return {};
  }

  bool has_rows_outermost(ValueId value) const { return layouts_[value] == RowLayout(); }

 private:
  using Dims = OperatorTraits::Dims;

  struct Source {
    RowOperand operand;
    RowLayout layout;
    const Shape& shape;
  };

  bool has_rows_in_front(ValueId value) const {
    return layouts_[value] == RowLayout() && dim_with_rows(value) == 0 &&
           values_[value].sizes[0] == rows_;
  }

  std::optional<RowLayout> layout_of(const Operand& operand) const {
    return operand.reads_value() ? layouts_[operand.value] : std::nullopt;
  }

  // Of a tensor's shape or a number's value.
  bool depends_on_count(ValueId value) const {
    return !values_[value].is_typed() ||
           std::ranges::any_of(values_[value].sizes,
                               [&](const Size& size) { return size.depends_on(rows_); });
  }

  // Empty unless the count is a factor of one size, once, and is in no other.
  std::optional<int64_t> dim_with_rows(ValueId tensor) const {
    const Shape& shape = values_[tensor].sizes;
    const auto has_count = [&](const Size& size) { return size.depends_on(rows_); };
    if (std::ranges::count_if(shape, has_count) != 1) return std::nullopt;
    const auto found = std::ranges::find_if(shape, has_count);
    const std::optional<Size> rest = found->over(rows_);
    return rest && !has_count(*rest) ? std::optional(found - shape.begin()) : std::nullopt;
  }

  const Node* first_that_fails(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (node.kind == Node::Kind::GradMode || node.kind == Node::Kind::Autocast ||
          node.kind == Node::Kind::Recompute) {
        if (const Node* inner = follow_region(node)) return inner;
      } else if (node.kind == Node::Kind::Backward) {
        if (!hand_on(std::span(node.operands).subspan(3, node.count(0)), results_of(node)))
          return &node;
      } else if (!passes(node)) {
        return &node;
      }
    }
    return nullptr;
  }

  const Node* follow_region(const Node& node) {
    const Graph& inner = node.graphs[0];
    if (!hand_on(std::span(node.operands).last(inner.inputs.size()), inner.inputs)) return &node;
    if (const Node* failing = first_that_fails(inner)) return failing;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const std::vector<ValueId>& made = node.results[i].values;
      if (!made.empty() && !hand_on({&inner.outputs[i], 1}, made)) return &node;
    }
    return nullptr;
  }

  // For values that are others under a new name. A damaged file may give them other sizes.
  bool hand_on(std::span<const Operand> from, const std::vector<ValueId>& to) {
    return std::ranges::equal(from, to, [&](const Operand& old, ValueId value) {
      layouts_[value] = layout_of(old);
      return !layouts_[value] || values_[old.value].sizes == values_[value].sizes;
    });
  }

  bool passes(const Node& node) {
    if (node.kind == Node::Kind::Arithmetic) return true;
    if (node.kind != Node::Kind::Operator) {
      const auto depends = [&](ValueId value) { return depends_on_count(value); };
      return std::ranges::none_of(reads_of(node), depends) &&
             std::ranges::none_of(results_of(node), depends);
    }
    const OperatorTraits traits = traits_of(node);
    std::vector<Source> sources;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const std::string& argument = node.op().schema().arguments()[i].name();
      const Operand& given = node.operands[i];
      const auto items = given.items.empty() ? std::span(&given, 1) : std::span(given.items);
      for (size_t item = 0; item < items.size(); ++item) {
        if (!items[item].reads_value()) continue;
        const Shape& shape = values_[items[item].value].sizes;
        if (const auto layout = layout_of(items[item])) {
          const bool lends_only_its_form = (traits.dims == Dims::Blind && argument == "self") ||
                                           (traits.name.ends_with("_as") && argument == "other");
          if (!lends_only_its_form)
            sources.push_back({{argument, item, layout->dim, std::ssize(shape)}, *layout, shape});
        } else if (depends_on_count(items[item].value) && !takes_as_size(traits, argument)) {
          return false;
        }
      }
    }
    const std::vector<ValueId> results = results_of(node);
    if (!sources.empty() && (results.empty() || !has_rows_where_needed(node, sources)))
      return false;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!follow_result(node, sources, results[i], i)) return false;
    }
    return true;
  }

  // The number of rows may be a size, but no value, as in x / len(x).
  static bool takes_as_size(const OperatorTraits& traits, std::string_view argument) {
    return traits.name == "_assert_scalar" ||
           (traits.is_known && has_word("size shape sizes repeats N", argument)) ||
           (has_word("arange slice slice_scatter", traits.name) && argument == "end");
  }

  // These would otherwise treat a row by its place, or by the others.
  static bool has_rows_where_needed(const Node& node, const std::vector<Source>& sources) {
    const std::string_view name = traits_of(node).name;
    const RowOperand& first = sources[0].operand;
    const bool is_along_rows = dimensions_in(node, "dim", first.rank) == std::vector{first.dim};
    if (name == "slice_scatter") return !is_along_rows || sources.size() == 2;
    if (name == "gather") return first.argument == "self" ? sources.size() == 2 : is_along_rows;
    if (name.starts_with("scatter")) return sources.size() == reads_of(node).size();
    if (name == "batch_norm") return node.argument("training")->is_zero();
    return name != "instance_norm" || written_by(node).empty();
  }

  bool follow_result(const Node& node, const std::vector<Source>& sources, ValueId result,
                     size_t index) {
    const ValueInfo& made = values_[result];
    if (!made.is_tensor) return sources.empty();
    if (sources.empty() && !depends_on_count(result)) return true;
    // A decomposed norm also returns statistics that are empty.
    if (index > 0 && made.sizes == Shape{0}) return true;
    const auto dim = dim_with_rows(result);
    if (!dim || (!written_by(node).empty() && (made.strides.empty() || made.strides[*dim] == 0)))
      return false;
    std::optional<RowLayout> layout;
    if (sources.empty()) layout = of_new_rows(node, made.sizes, *dim);
    for (const Source& source : sources) {
      const auto own = of_result(node, source, index, made.sizes, *dim);
      if (!own || layout.value_or(*own) != *own) return false;
      layout = own;
    }
    layouts_[result] = layout;
    return layout.has_value();
  }

  std::optional<RowLayout> of_new_rows(const Node& node, const Shape& shape, int64_t dim) const {
    const OperatorTraits traits = traits_of(node);
    if (traits.dims == Dims::Range) {
      const Operand* start = node.argument("start");
      const bool counts = shape[0] == rows_ && node.argument("step") == nullptr &&
                          (start == nullptr || start->is_zero());
      return counts ? std::optional(RowLayout{.is_position = true}) : std::nullopt;
    }
    if (traits.dims == Dims::Blind) return RowLayout{dim};
    if (!has_word("expand expand_as repeat", traits.name) || !node.operands[0].reads_value())
      return std::nullopt;
    const Shape& source = values_[node.operands[0].value].sizes;
    const int64_t own = dim - std::ssize(shape) + std::ssize(source);
    return own < 0 || source[own] == 1 ? std::optional(RowLayout{dim}) : std::nullopt;
  }

  std::optional<RowLayout> of_result(const Node& node, const Source& source, size_t index,
                                     const Shape& shape, int64_t dim) const {
    const OperatorTraits traits = traits_of(node);
    RowLayout layout{dim, source.layout.outer, source.layout.is_position};
    if (traits.dims == Dims::Reshape && node.argument("dtype") == nullptr) {
      const auto outer = (product_before(source.shape, source.layout.dim) * layout.outer)
                             .over(product_before(shape, dim));
      if (!outer || !shape[dim].over(*outer * rows_)) return std::nullopt;
      layout.outer = *outer;
      return layout;
    }
    if (shape[dim] != source.shape[source.layout.dim]) return std::nullopt;
    if (traits.dims == Dims::Index) {
      layout.is_position = false;
      return after_index(node, source, std::ssize(shape)) == dim ? std::optional(layout)
                                                                 : std::nullopt;
    }
    // Positions may only be arranged, to pick each row's own entries.
    if (layout.is_position && !has_word("alias clone contiguous expand slice", traits.name))
      return std::nullopt;
    return row_dim_of_result(node, source.operand, index, std::ssize(shape)) == dim
               ? std::optional(layout)
               : std::nullopt;
  }

  std::optional<int64_t> after_index(const Node& node, const Source& source,
                                     int64_t result_rank) const {
    const Operand& self = node.operands[0];
    const std::vector<Operand>& indices = node.operands[1].items;
    std::vector<int64_t> indexed;
    for (int64_t d = 0; d < std::ssize(indices); ++d) {
      if (!indices[d].reads_value()) continue;
      // Those of other dtypes are masks.
      const at::ScalarType dtype = values_[indices[d].value].dtype;
      if (dtype != at::kLong && dtype != at::kInt) return std::nullopt;
      indexed.push_back(d);
    }
    if (indexed.empty() || !self.reads_value()) return std::nullopt;
    // The indices are broadcast to one block of dimensions, which is in front if they lie apart.
    const auto rank_of = [&](const Operand& tensor) {
      return std::ssize(values_[tensor.value].sizes);
    };
    const int64_t count = std::ssize(indexed);
    const int64_t block = result_rank - rank_of(self) + count;
    const int64_t start = indexed.back() - indexed[0] + 1 == count ? indexed[0] : 0;
    const auto in_block = [&](const Operand& index, int64_t dim) {
      return start + block - rank_of(index) + dim;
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
      if (!of_index || source.shape[dim] != rows_) return std::nullopt;
      return in_block(indices[dim], of_index->dim);
    }
    if (dim < start) return dim;
    return dim + block -
           std::ranges::count_if(indexed, [&](int64_t d) { return d < source.operand.dim; });
  }

  Values values_;
  Size rows_;
  const Layers& layers_;
  std::vector<std::optional<RowLayout>> layouts_;
};

// Sets `proof`, unless the inputs have no rows.
std::string prove_rows(const Graph& graph, const Values& values, std::span<const ValueId> batch,
                       const Layers& layers, std::optional<RowProof>& proof) {
  if (batch.empty()) return "it takes no tensor";
  std::map<std::string, Size> first_sizes;
  for (const ValueId input : batch) {
    const ValueInfo& info = values[input];
    if (!info.is_tensor || info.sizes.empty() || !info.sizes[0].is_symbol())
      return concat("the input ", quote(info.name), " has no free first size");
    first_sizes.emplace(info.sizes[0].text(), values[batch[0]].sizes[0]);
  }
  // Dim.AUTO gives each input a symbol of its own.
  const Size rows = values[batch[0]].sizes[0];
  first_sizes.erase(rows.text());
  Values unified = values;
  for (ValueInfo& value : unified) {
    for (Size& size : value.sizes) size = size.with(first_sizes);
  }
  return proof.emplace(std::move(unified), rows, layers).fault_of(graph, batch);
}

}  // namespace

std::string why_rows_may_mix(const Graph& graph, const Values& values,
                             std::span<const ValueId> batch, const Layers& layers) {
  std::optional<RowProof> proof;
  return prove_rows(graph, values, batch, layers, proof);
}

std::vector<bool> values_by_rows(const Graph& graph, const Values& values,
                                 std::span<const ValueId> batch, const Layers& layers) {
  std::vector<bool> by_rows(values.size());
  std::optional<RowProof> proof;
  if (!prove_rows(graph, values, batch, layers, proof).empty() || !proof) return by_rows;
  for (ValueId value = 0; value < values.size(); ++value)
    by_rows[value] = proof->has_rows_outermost(value);
  return by_rows;
}

}  // namespace torchrig::detail
