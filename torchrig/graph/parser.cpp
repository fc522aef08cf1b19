#include <charconv>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/graph/graph_text.h"

// See Note [The text of a graph].
namespace torchrig::detail {
namespace {

// Recursive descent. A line break is a token, since it ends a node.
class GraphParser {
 public:
  explicit GraphParser(std::string_view text) : text_(text), rest_(text) {}

  ParsedGraph parse() && {
    skip_lines();
    expect("graph(");
    parsed_.graph = graph();
    skip_lines();
    if (!rest_.empty()) reject("the end");
    return std::move(parsed_);
  }

 private:
  using Names = std::unordered_map<std::string, ValueId>;

  [[noreturn]] void reject(std::string_view wanted) const {
    fail("Line ", 1 + std::ranges::count(text_.substr(0, text_.size() - rest_.size()), '\n'),
         " of the graph needs ", wanted, " at ",
         quote(rest_.substr(0, std::min<size_t>(rest_.find('\n'), 30))), '.');
  }

  bool sees(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.starts_with(token);
  }

  bool take(std::string_view token) {
    if (!sees(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) reject(quote(token));
  }

  void skip_lines() {
    while (take("\n")) {
    }
  }

  std::string cut(size_t length) {
    std::string piece(rest_.substr(0, length));
    rest_.remove_prefix(piece.size());
    return piece;
  }

  std::string word(std::string_view ends = " ,()[]{}=\n") {
    sees("");
    if (rest_.empty() || ends.find(rest_[0]) != std::string::npos) reject("a word");
    return cut(rest_.find_first_of(ends));
  }

  std::string quoted() {
    expect("\"");
    std::string text = cut(rest_.find('"'));
    expect("\"");
    return text;
  }

  template <typename Item>
  auto list(std::string_view end, const Item& item) -> std::vector<decltype(item())> {
    std::vector<decltype(item())> items;
    while (!take(end)) {
      if (!items.empty()) expect(",");
      items.push_back(item());
    }
    return items;
  }

  Shape shape(std::string_view end) {
    return list(end, [&] {
      size_t length = 0;
      for (int depth = 0; length < rest_.size(); ++length) {
        if (depth == 0 && (rest_[length] == ',' || rest_[length] == end[0])) break;
        depth += rest_[length] == '(' ? 1 : rest_[length] == ')' ? -1 : 0;
      }
      if (length == rest_.size()) reject(quote(end));
      return Size::parse(cut(length));
    });
  }

  ValueId definition(Names& names) {
    expect("%");
    ValueInfo value{.name = word(" :\n")};
    expect(":");
    const std::string type = word();
    value.is_tensor = type == "tensor" || take("[");
    if (const auto dtype = dtype_by_name(type); dtype && value.is_tensor) {
      value.dtype = *dtype;
      value.sizes = shape("]");
      value.strides =
          rest_.starts_with('{') && take("{") ? shape("}") : contiguous_strides(value.sizes);
    } else if (type == "int" || type == "float" || type == "bool") {
      value.dtype = type == "int" ? at::kLong : type == "bool" ? at::kBool : at::kDouble;
      value.sizes = take("(") ? shape(")") : Shape{Size::unknown()};
    } else if (type != "tensor" && type != "any") {
      reject("a type");
    }
    value.outlives_call = take("persistent");
    if (!names.emplace(value.name, parsed_.values.size()).second) reject("a new name");
    parsed_.values.push_back(std::move(value));
    return parsed_.values.size() - 1;
  }

  c10::IValue constant() {
    if (sees("\"")) return quoted();
    if (take("complex(")) {
      const auto parts = list(")", [&] { return constant().toScalar().toDouble(); });
      return c10::complex<double>(parts.at(0), parts.at(1));
    }
    if (take("device(")) return list(")", [&] { return c10::Device(quoted()); }).at(0);
    const std::string text = word();
    if (text == "None") return {};
    if (text == "True" || text == "False") return text == "True";
    const char* end = text.data() + text.size();
    if (int64_t whole = 0; std::from_chars(text.data(), end, whole).ptr == end) return whole;
    if (double real = 0; std::from_chars(text.data(), end, real).ptr == end) return real;
    if (const auto dtype = dtype_by_name(text)) return *dtype;
    reject("a constant");
  }

  Operand operand(const Names& names) {
    const auto item = [&] { return operand(names); };
    if (take("[")) return {.kind = Operand::Kind::List, .items = list("]", item)};
    if (take("by_mode(")) return {.kind = Operand::Kind::ByMode, .items = list(")", item)};
    if (!sees("device(") && take("device")) return {.kind = Operand::Kind::Device};
    if (!take("%")) return Operand::of(constant());
    const auto found = names.find(word());
    if (found == names.end()) reject("a value that was made before");
    return Operand::reading(found->second);
  }

  Node call(const std::string& name, std::vector<Operand> operands) {
    if (const auto* kind = std::ranges::find(Node::kKindNames, name);
        kind != Node::kKindNames.end())
      return {.kind = static_cast<Node::Kind>(kind - Node::kKindNames.begin()),
              .operands = std::move(operands)};
    if (name.find("::") == std::string::npos) {
      if (find_number_function(name) == nullptr) reject("a known function");
      return {.kind = Node::Kind::Arithmetic,
              .function = find_number_function(name),
              .operands = std::move(operands)};
    }
    const size_t dot = std::min(name.find('.'), name.size());
    const auto op = c10::Dispatcher::singleton().findSchema(
        {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
    if (!op) reject("a known operator");
    Node node = operator_node(*op);
    const auto& formals = op->schema().arguments();
    for (size_t i = 0; i < std::max(formals.size(), operands.size()); ++i) {
      if (i >= operands.size() && formals[i].default_value()) continue;
      if (i >= std::min(formals.size(), operands.size()) ||
          !fit_to_type(operands[i], formals[i].type(), formals[i].N().value_or(0), parsed_.values))
        reject(concat("the arguments of ", op->schema()));
      node.operands[i] = std::move(operands[i]);
    }
    return node;
  }

  Node node(Names& names) {
    const auto one = [&] { return definition(names); };
    std::vector<Result> results;
    if (sees("%") || sees("[") || sees("_")) {
      results = list("=", [&] {
        return take("_") ? Result() : take("[") ? Result{list("]", one), true} : Result{{one()}};
      });
    }
    const std::string name = word();
    expect("(");
    Node node = call(name, list(")", [&] { return operand(names); }));
    node.results = std::move(results);
    if (take("kept")) node.kept = constant().toInt();
    if (take("checkpoint")) node.checkpoint = constant().toInt();
    node.checks_rows = take("checks_rows");
    if (take("in_eval")) node.in_eval = operand(names);
    for (uint32_t layer = take("in") ? parsed_.layers.add(quoted()) : 0; layer != 0;
         layer = parsed_.layers[layer].parent)
      node.layers.insert(node.layers.begin() + 1, layer);
    while (take("graph(")) node.graphs.push_back(graph());
    expect("\n");
    return node;
  }

  Graph graph() {
    Names names;
    Graph graph;
    graph.inputs = list(")", [&] { return definition(names); });
    expect("{");
    for (skip_lines(); !take("return"); skip_lines()) graph.nodes.push_back(node(names));
    graph.outputs = list("\n", [&] { return operand(names); });
    skip_lines();
    expect("}");
    return graph;
  }

  std::string_view text_;
  std::string_view rest_;
  ParsedGraph parsed_;
};

}  // namespace

std::optional<at::ScalarType> dtype_by_name(std::string_view name) {
#define TORCHRIG_DTYPE(_, name) at::ScalarType::name,
  for (const at::ScalarType dtype : {AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(TORCHRIG_DTYPE)}) {
    if (dtype_name(dtype) == name) return dtype;
  }
#undef TORCHRIG_DTYPE
  return std::nullopt;
}

ParsedGraph parse_graph(std::string_view text) {
  ParsedGraph parsed = GraphParser(text).parse();
  verify(parsed.graph, parsed.values);
  return parsed;
}

}  // namespace torchrig::detail
