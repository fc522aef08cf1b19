#include "torchrig/server/row_flow.h"

#include <set>

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/exported/operands.h"

namespace torchrig::detail {
namespace {

bool is_among(std::string_view names, const std::string& name) {
  return concat(' ', names, ' ').find(' ' + name + ' ') != std::string::npos;
}

// These read no values of their inputs.
constexpr std::string_view kBlind =
    "sym_size sym_numel sym_stride _assert_tensor_metadata new_empty new_full new_ones new_zeros "
    "empty full ones zeros empty_like full_like ones_like zeros_like";
// These only arrange them, so the shapes tell what becomes of the rows.
constexpr std::string_view kArranging =
    "alias clone contiguous detach expand expand_as flatten permute reshape slice slice_scatter "
    "squeeze stack t to _to_copy transpose type_as unflatten unsqueeze _unsafe_view view view_as";
// Beside those that LibTorch tags as pointwise. A product that sums over the rows loses their
// dimension.
constexpr std::string_view kRowBlind =
    "__and__ __or__ __xor__ copy dropout native_dropout feature_dropout elu gelu hardsigmoid "
    "hardswish hardtanh leaky_relu log_sigmoid mish prelu relu6 rsub silu softplus floor_divide "
    "masked_fill where "
    "embedding one_hot linear addmm baddbmm bmm matmul mm einsum";
// These work along their argument "dim", which by default is the last, or changes the shape.
constexpr std::string_view kAlongDim =
    "all amax amin any argmax argmin cat chunk concat cumsum flip gather glu index_select "
    "linalg_vector_norm log_softmax _log_softmax logsumexp max mean min narrow norm "
    "repeat_interleave select select_scatter softmax _softmax sort split split_with_sizes std sum "
    "topk unbind var var_mean";
// These take a batch in front.
constexpr std::string_view kBatched =
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution "
    "group_norm native_group_norm instance_norm pixel_shuffle _native_batch_norm_legit_no_training";

class RowFlow {
 public:
  /// Takes the size of the rows, such as "Symbol('s7', positive=True, integer=True)".
  explicit RowFlow(const std::string& size)
      : size_(size), symbol_(size.substr(0, size.find('\'', size.find('\'') + 1) + 1)) {}

  bool leads_with_rows(const Json& graph, const Json& argument) const {
    if (!argument.contains("as_tensor")) return value_name(argument) == nullptr;
    return row_dimensions(graph, argument) == std::vector<int64_t>{0} &&
           text_of(sizes_of(graph, argument)[0]) == size_;
  }

  bool keeps_apart(const Json& graph) {
    return std::ranges::all_of(graph.at("nodes"),
                               [&](const Json& node) { return keeps_apart(graph, node); });
  }

  static const Json& sizes_of(const Json& graph, const Json& tensor) {
    return graph.at("tensor_values").at(*value_name(tensor)).at("sizes");
  }
  static std::string text_of(const Json& size) {
    return size.contains("as_expr") ? size.at("as_expr").at("expr_str") : "";
  }

 private:
  static void add_values(const Json& argument, std::vector<Json>& all) {
    if (value_name(argument) != nullptr) all.push_back(argument);
    for (const Json& item : list_items(argument).value_or(std::vector<Json>()))
      add_values(item, all);
  }

  std::vector<int64_t> row_dimensions(const Json& graph, const Json& value) const {
    std::vector<int64_t> found;
    if (!graph.at("tensor_values").contains(*value_name(value))) return found;
    const Json& sizes = sizes_of(graph, value);
    for (int64_t d = 0; d < std::ssize(sizes); ++d) {
      if (text_of(sizes[d]).find(symbol_) != std::string::npos) found.push_back(d);
    }
    return found;
  }

  static Json argument_of(const Json& node, const char* name) {
    for (const Json& input : node.at("inputs")) {
      if (input.at("name") == name) return input.at("arg");
    }
    return Json::object();
  }

  static bool is_pointwise(const std::string& name) {
    return std::ranges::any_of(std::array{"", "Tensor"}, [&](const char* overload) {
      const auto op = c10::Dispatcher::singleton().findSchema({"aten::" + name, overload});
      return op && op->hasTag(at::Tag::pointwise);
    });
  }

  // Whether the number of rows is used as more than a size, as in x / len(x).
  bool computes_with_count(const Json& graph, const Json& node, const std::string& name) const {
    return std::ranges::any_of(node.at("inputs"), [&](const Json& input) {
      std::vector<Json> values;
      if (!is_among(is_among("arange slice", name) ? "end" : "size shape sizes N",
                    input.at("name")))
        add_values(input.at("arg"), values);
      return std::ranges::any_of(values, [&](const Json& value) {
        return std::ranges::any_of(
            std::array{"sym_int_values", "sym_float_values"}, [&](const char* table) {
              return graph.contains(table) &&
                     text_of(graph.at(table).value(*value_name(value), Json::object()))
                             .find(symbol_) != std::string::npos;
            });
      });
    });
  }

  // For an operator whose first input with rows has them at `rows`, of `rank` dimensions.
  bool passes_rows(const Json& node, const std::string& name, int64_t rows, int64_t rank) const {
    const auto count_of = [&](const char* key) {
      return std::ssize(list_items(argument_of(node, key)).value_or(std::vector<Json>()));
    };
    if (is_among(kAlongDim, name)) {
      const Json dim = argument_of(node, name == "flip" ? "dims" : "dim");
      return dim.empty() ? rows < rank - 1
                         : std::ranges::none_of(
                               list_items(dim).value_or(std::vector{dim}),
                               [&](const Json& item) {
                                 return !item.contains("as_int") || item.at("as_int") == rows ||
                                        item.at("as_int") == rows - rank;
                               });
    }
    if (name == "index") {
      const auto indices = list_items(argument_of(node, "indices")).value_or(std::vector<Json>());
      const std::string* index = rows < std::ssize(indices) ? value_name(indices[rows]) : nullptr;
      return index == nullptr || positions_.contains(*index);
    }
    if (is_among("layer_norm native_layer_norm rms_norm", name))
      return rows < rank - count_of("normalized_shape");
    if (is_among("pad constant_pad_nd", name)) return rows < rank - (count_of("pad") / 2);
    if (is_among("scaled_dot_product_attention tril triu", name)) return rows < rank - 2;
    if (is_among("lstm gru", name))
      return rank == 3 &&
             rows == (argument_of(node, "batch_first").value("as_bool", false) ? 0 : 1);
    if (name == "batch_norm")
      return rows == 0 && argument_of(node, "running_mean").contains("as_tensor");
    if (is_among(kBatched, name) || name.find("_pool") != std::string::npos ||
        name.starts_with("upsample_"))
      return rows == 0 && rank > 2;
    return is_among(kArranging, name) || is_among(kRowBlind, name) || is_pointwise(name);
  }

  bool keeps_apart(const Json& graph, const Json& node) {
    const std::string target = node.at("target");
    constexpr std::string_view kAten = "torch.ops.aten.";
    std::string name = target.starts_with(kAten)
                           ? target.substr(kAten.size(), target.rfind('.') - kAten.size())
                           : "";
    if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
    std::vector<Json> inputs;
    std::vector<Json> outputs;
    for (const Json& input : node.at("inputs")) add_values(input.at("arg"), inputs);
    for (const Json& output : node.at("outputs")) add_values(output, outputs);
    const bool reads_positions = std::ranges::any_of(
        inputs, [&](const Json& value) { return positions_.contains(*value_name(value)); });
    if (target.find(".higher_order.") != std::string::npos) {
      return target.find(".wrap_with_") != std::string::npos && !reads_positions &&
             std::ranges::all_of(node.at("inputs"), [&](const Json& input) {
               return !input.at("arg").contains("as_graph") ||
                      RowFlow(size_).keeps_apart(input.at("arg").at("as_graph").at("graph"));
             });
    }
    if (!target.starts_with("torch.ops.") || name == "_assert_scalar") return true;
    if (computes_with_count(graph, node, name)) return false;
    if (is_among(kBlind, name)) return true;

    const auto has_rows = [&](const Json& value) { return !row_dimensions(graph, value).empty(); };
    // arange(len(x)) may only be reshaped, to pick each row's own entries.
    if (reads_positions ? name != "index"
                        : name == "arange" && std::ranges::any_of(outputs, has_rows)) {
      for (const Json& value : outputs) positions_.insert(*value_name(value));
      return (name == "arange" && argument_of(node, "start").empty()) || is_among(kArranging, name);
    }
    const auto first = std::ranges::find_if(inputs, has_rows);
    if (first == inputs.end()) return name == "expand" || std::ranges::none_of(outputs, has_rows);
    // Positions would pick from a table that has no rows.
    if (reads_positions && first != inputs.begin()) return false;
    const bool only_indices_have_rows = name == "index" && first != inputs.begin();
    return (only_indices_have_rows || passes_rows(node, name, row_dimensions(graph, *first)[0],
                                                  std::ssize(sizes_of(graph, *first)))) &&
           std::ranges::all_of(outputs, [&](const Json& value) {
             // A decomposed norm also returns statistics that are empty.
             return row_dimensions(graph, value).size() == 1 ||
                    (value.contains("as_tensor") &&
                     sizes_of(graph, value) == Json::parse(R"([{"as_int": 0}])"));
           });
  }

  std::set<std::string> positions_;
  std::string size_;
  std::string symbol_;
};

}  // namespace

bool keeps_rows_apart(const Json& program) {
  const Json& graph = program.at("graph_module").at("graph");
  const Json& specs = program.at("graph_module").at("signature");
  std::vector<Json> ends;
  for (const auto& [values, kinds] :
       {std::pair("inputs", "input_specs"), std::pair("outputs", "output_specs")}) {
    for (size_t i = 0; i < specs.at(kinds).size(); ++i) {
      if (is_users(specs.at(kinds)[i])) ends.push_back(graph.at(values).at(i));
    }
  }
  const auto first =
      std::ranges::find_if(ends, [](const Json& end) { return end.contains("as_tensor"); });
  if (first == ends.end() || RowFlow::sizes_of(graph, *first).empty()) return false;
  const std::string size = RowFlow::text_of(RowFlow::sizes_of(graph, *first)[0]);
  RowFlow flow(size);
  return size.starts_with("Symbol(") &&
         std::ranges::all_of(ends,
                             [&](const Json& end) { return flow.leads_with_rows(graph, end); }) &&
         flow.keeps_apart(graph);
}

}  // namespace torchrig::detail
