#include "torchrig/exported/graph_reader.h"

#include <set>

#include "torchrig/exported/builtin_operators.h"
#include "torchrig/exported/functionalized.h"
#include "torchrig/exported/operands.h"
#include "torchrig/exported/origins.h"
#include "torchrig/exported/transforms.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/operators.h"
#include "torchrig/graph/regions.h"

namespace torchrig::detail {
namespace {

constexpr std::string_view kOperators = "torch.ops.";
constexpr std::string_view kTransforms = "torch._functorch.predispatch.";
constexpr std::string_view kHigherOrder = "torch.ops.higher_order.";

// "torch.ops.aten.add.Tensor" as aten::add and Tensor.
c10::OperatorName operator_name(std::string target) {
  target.erase(0, kOperators.size());
  const size_t last = target.rfind('.');
  const std::string overload = target.substr(last + 1);
  target.resize(std::min(last, target.size()));
  if (const size_t dot = target.find('.'); dot != std::string::npos) target.replace(dot, 1, "::");
  return {target, overload == "default" ? "" : overload};
}

// What a program's graphs have in common while they are read.
struct Reading {
  c10::Device home;
  const Pt2Archive& archive;
  Layers& layers;
  Values& values;
  std::set<std::string> missing = {};
  // By their text. A graph has few, many times each.
  std::unordered_map<std::string, Size> sizes = {};
};

// Reads one graph, which has names of its own. A node whose operator is missing only gets its
// results, so that reading can go on to find the others.
class GraphReader {
 public:
  GraphReader(const Json& json, Reading& reading, std::vector<uint32_t> layers)
      : json_(json), reading_(reading), archive_(reading.archive), layers_(std::move(layers)) {}

  Graph read() && {
    for (const Json& input : json_.at("inputs")) {
      const std::string* name = value_name(input);
      graph_.inputs.push_back(name != nullptr ? define(*name, is_tensor(input)) : new_value({}));
    }
    for (const Json& node : json_.at("nodes")) read_node(node);
    if (!open_backwards_.empty()) archive_.damaged("a backward has no end");
    for (const Json& output : json_.at("outputs")) append_flat(operand(output), graph_.outputs);
    return std::move(graph_);
  }

 private:
  static bool is_tensor(const Json& argument) {
    return argument.contains("as_tensor") || argument.contains("as_optional_tensor");
  }

  static void append_flat(const Operand& operand, std::vector<Operand>& all) {
    if (operand.kind != Operand::Kind::List) return all.push_back(operand);
    for (const Operand& item : operand.items) append_flat(item, all);
  }

  ValueId new_value(ValueInfo info) {
    reading_.values.push_back(std::move(info));
    return reading_.values.size() - 1;
  }

  Size size(const Json& json) {
    if (!json.contains("as_expr")) return read_size(json);
    const auto [entry, is_new] = reading_.sizes.try_emplace(json.at("as_expr").at("expr_str"));
    if (is_new) entry->second = read_size(json);
    return entry->second;
  }

  const Json* type_in(const char* table, const std::string& name) const {
    const auto entries = json_.find(table);
    return entries != json_.end() && entries->contains(name) ? &entries->at(name) : nullptr;
  }

  ValueId define(const std::string& name, bool is_tensor) {
    ValueInfo info{.name = name, .is_tensor = is_tensor};
    if (const Json* meta = is_tensor ? type_in("tensor_values", name) : nullptr) {
      info.dtype = archive_.dtype(meta->at("dtype"));
      for (const Json& each : meta->at("sizes")) info.sizes.push_back(size(each));
      for (const Json& each : meta->at("strides")) info.strides.push_back(size(each));
      if (info.strides.size() != info.sizes.size()) info.strides.clear();
    }
    for (const auto& [table, dtype] :
         {std::pair("sym_int_values", at::kLong), std::pair("sym_float_values", at::kDouble),
          std::pair("sym_bool_values", at::kBool)}) {
      const Json* number = is_tensor ? nullptr : type_in(table, name);
      if (number == nullptr) continue;
      info.dtype = dtype;
      info.sizes = {dtype == at::kBool ? Size::unknown() : size(*number)};
    }
    return by_name_[name] = new_value(std::move(info));
  }

  Operand operand(const Json& argument) {
    if (const std::string* name = value_name(argument)) {
      const auto found = by_name_.find(*name);
      if (found == by_name_.end())
        archive_.damaged("it uses " + quote(*name) + " before making it");
      return Operand::reading(found->second);
    }
    if (const auto items = list_items(argument)) {
      Operand list{.kind = Operand::Kind::List};
      for (const Json& item : *items) list.items.push_back(operand(item));
      return list;
    }
    c10::IValue constant = read_constant(argument, archive_);
    if (constant.isDevice() && constant.toDevice().type() == reading_.home.type())
      return {.kind = Operand::Kind::Device};
    return Operand::of(std::move(constant));
  }

  Result result(const Json& argument) {
    if (const std::string* name = value_name(argument))
      return {{define(*name, is_tensor(argument))}};
    const auto items = list_items(argument);
    if (!items) return {};
    Result list{.is_list = true};
    for (const Json& item : *items) {
      const std::string* name = value_name(item);
      list.values.push_back(name != nullptr ? define(*name, is_tensor(item)) : new_value({}));
    }
    return list;
  }

  void read_node(const Json& json) {
    const Json& metadata = json.at("metadata");
    // The exporter's own nodes, which read sizes, are in no module.
    if (auto layers =
            reading_.layers.enter(metadata.value("nn_module_stack", ""), archive_.prefix());
        !layers.empty())
      layers_ = std::move(layers);
    auto target = json.at("target").get<std::string>();
    // run_decompositions() writes detach() so, which would let gradients through.
    if (target == "torch.ops.aten.alias.default" &&
        metadata.value("torch_fn", "").starts_with("detach"))
      target = "torch.ops.aten.detach.default";
    // It asserts the dtype and device at export, which autocast and move_to() may change.
    if (target == "torch.ops.aten._assert_tensor_metadata.default") return;
    std::optional<Node> node;
    if (target == "torch.ops.higher_order.auto_functionalized_v2") {
      for (const Json& plain : unwrap_functionalized(json)) read_node(plain);
      return;
    }
    if (target == "torch.ops.higher_order.with_effects") return read_with_effects(json);
    if (target == "torch.ops.torchrig.output_gradients.default") return begin_backward(json);
    if (target == "torch.ops.torchrig.with_backward.default") {
      node = end_backward(json.at("inputs"));
    } else if (target.starts_with(kTransforms)) {
      node = read_transform(target, json.at("inputs"));
    } else if (target.starts_with(kHigherOrder)) {
      node = read_control(target.substr(kHigherOrder.size()), json.at("inputs"));
    } else if (target.starts_with(kOperators)) {
      node = read_operator(target, json.at("inputs"));
    } else {
      node = read_arithmetic(target, json.at("inputs"));
    }
    std::vector<Result> results;
    for (const Json& output : json.at("outputs")) results.push_back(result(output));
    if (!node) return;
    node->origin = read_origin(metadata);
    if (const std::string custom = metadata.value("custom", ""); custom.starts_with('{'))
      node->checkpoint = parse_json(custom, archive_.path()).value("torchrig_checkpoint", 0U);
    add(std::move(*node), std::move(results));
  }

  void add(Node node, std::vector<Result> results) {
    size_t returned = node.kind == Node::Kind::Operator ? node.op().schema().returns().size() : 1;
    if (!node.graphs.empty()) {
      returned =
          node.kind == Node::Kind::Backward ? node.count(0) : node.graphs.back().outputs.size();
      if (results.size() == 1 && results[0].is_list) {
        const std::vector<ValueId> flat = std::move(results[0].values);
        results.clear();
        for (const ValueId value : flat) results.push_back({{value}});
      }
    }
    if (node.kind == Node::Kind::Transform) returned = results.size();
    // A node that returns nothing may be written as returning None.
    if (std::ranges::all_of(results, [](const Result& r) { return r.values.empty(); }))
      results.assign(returned, {});
    node.results = std::move(results);
    node.layers = layers_;
    graph_.nodes.push_back(std::move(node));
  }

  std::optional<Node> read_operator(const std::string& target, const Json& inputs) {
    const c10::OperatorName name = operator_name(target);
    if (does_io(name.name)) {
      fail_on(archive_.path(), "its program calls ", quote(name.name),
              ", which does input or output, and is refused. Export a model without it.");
    }
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op) op = builtin_operator(name);
    if (!op) return lacking(c10::toString(name));
    Node node = operator_node(*op);
    const auto& arguments = op->schema().arguments();
    std::vector<bool> is_given(arguments.size());
    for (size_t place = 0; const Json& input : inputs) {
      auto key = input.at("name").get<std::string>();
      if (key.empty() && place < arguments.size()) key = arguments[place++].name();
      const std::optional<int> index = op->schema().argumentIndexWithName(key);
      if (!index) misfit(*op, key);
      node.operands[*index] = operand(input.at("arg"));
      is_given[*index] = true;
      if (!fit_to_type(node.operands[*index], arguments[*index].type(),
                       arguments[*index].N().value_or(0), reading_.values))
        misfit(*op, key);
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!is_given[i] && !arguments[i].default_value()) misfit(*op, arguments[i].name());
    }
    return node;
  }

  [[noreturn]] void misfit(const c10::OperatorHandle& op, const std::string& argument) const {
    fail_on(archive_.path(), "its program's argument ", quote(argument), " does not fit ",
            op.schema(), ". Export it with the version of PyTorch that this program is built on.");
  }

  std::optional<Node> lacking(const std::string& name) {
    reading_.missing.insert(escape(name));
    return {};
  }

  std::optional<Node> read_arithmetic(const std::string& target, const Json& inputs) {
    Node node{.kind = Node::Kind::Arithmetic, .function = find_number_function(target)};
    if (node.function == nullptr) return lacking(target);
    for (const Json& input : inputs) append_flat(operand(input.at("arg")), node.operands);
    if (!node.function->takes(node.operands.size())) return lacking(target);
    return node;
  }

  std::optional<Node> read_transform(const std::string& target, const Json& inputs) {
    const std::string name = target.substr(kTransforms.size());
    if (!Transforms::has(name)) return lacking(target);
    Node node{.kind = Node::Kind::Transform, .operands = {Operand::of(name)}};
    for (const Json& input : inputs) append_flat(operand(input.at("arg")), node.operands);
    return node;
  }

  // (token, operator, arguments...), which gives a token first. Nodes run in order without them.
  void read_with_effects(Json json) {
    Json& inputs = json.at("inputs");
    Json& outputs = json.at("outputs");
    const Operand token = operand(inputs.at(0).at("arg"));
    if (const std::string* name = value_name(outputs.at(0)); name != nullptr && token.reads_value())
      by_name_[*name] = token.value;
    json["target"] = inputs.at(1).at("arg").at("as_operator");
    inputs.erase(inputs.begin(), inputs.begin() + 2);
    outputs.erase(0);
    read_node(json);
  }

  // Our exporter puts the nodes of a Function's backward() between two marks.
  void begin_backward(const Json& json) {
    open_backwards_.push_back({graph_.nodes.size(), result(json.at("outputs").at(0)).values});
  }

  // (results, inputs, the inputs' gradients)
  Node end_backward(const Json& inputs) {
    if (open_backwards_.empty()) archive_.damaged("a backward has no start");
    const OpenBackward open = std::move(open_backwards_.back());
    open_backwards_.pop_back();
    std::array<std::vector<Operand>, 3> lists;
    for (size_t i = 0; i < lists.size(); ++i)
      append_flat(operand(inputs.at(i).at("arg")), lists[i]);
    Node node{
        .kind = Node::Kind::Backward,
        .operands = {Operand::of(std::ssize(lists[0])), Operand::of(std::ssize(lists[1])), {}},
        .graphs = {take_tail(graph_, open.first_node, open.gradients, lists[2], reading_.values)}};
    std::ranges::copy(lists[0], std::back_inserter(node.operands));
    std::ranges::copy(lists[1], std::back_inserter(node.operands));
    for (const ValueId saved : std::span(node.graphs[0].inputs).subspan(open.gradients.size()))
      node.operands.push_back(Operand::reading(saved));
    return node;
  }

  std::optional<Node> read_control(const std::string& name, const Json& inputs) {
    static const std::map<std::string, Node::Kind> forms{
        {"cond", Node::Kind::Cond},
        {"map_impl", Node::Kind::Scan},
        {"scan", Node::Kind::Scan},
        {"while_loop", Node::Kind::While},
        {"wrap_with_set_grad_enabled", Node::Kind::GradMode},
        {"wrap_with_autocast", Node::Kind::Autocast}};
    const auto found = forms.find(name);
    if (found == forms.end()) {
      fail_on(archive_.path(), "its program uses the higher-order operator ", quote(name),
              ", which cannot be run. Write that part with cond, while_loop, scan, map or plain "
              "operators.");
    }
    Node node{.kind = found->second};
    if (node.kind == Node::Kind::Scan) {
      const auto length = [&](size_t i) {
        return Operand::of(std::ssize(inputs.at(i).at("arg").front()));
      };
      node.operands = name == "scan" ? std::vector{length(1), length(2)}
                                     : std::vector{Operand::of(0), length(1)};
    }
    for (const Json& input : inputs) {
      if (const Json& argument = input.at("arg"); argument.contains("as_graph")) {
        node.graphs.push_back(
            GraphReader(argument.at("as_graph").at("graph"), reading_, layers_).read());
      } else {
        append_flat(operand(argument), node.operands);
      }
    }
    if (node.graphs.empty() || (node.operands.empty() && node.kind == Node::Kind::Autocast))
      archive_.damaged("its " + name + " has no graph or no operands");
    if (node.kind == Node::Kind::Autocast) {
      Operand& device = node.operands[0];
      if (!device.constant.isString()) archive_.damaged("its autocast has no device");
      device = operand({{"as_device", {{"type", device.constant.toStringRef()}}}});
    }
    return node;
  }

  struct OpenBackward {
    size_t first_node;
    std::vector<ValueId> gradients;
  };

  const Json& json_;
  Reading& reading_;
  const Pt2Archive& archive_;
  std::vector<uint32_t> layers_;
  std::unordered_map<std::string, ValueId> by_name_;
  Graph graph_;
  std::vector<OpenBackward> open_backwards_;
};

}  // namespace

Graph read_graph(const Json& graph, c10::Device home, const Pt2Archive& archive, Layers& layers,
                 Values& values) {
  Reading reading{home, archive, layers, values};
  Graph result = GraphReader(graph, reading, {0}).read();
  if (!reading.missing.empty()) {
    fail_on(archive.path(), "its program needs operators that this process lacks: ",
            comma_list({reading.missing.begin(), reading.missing.end()}, 20),
            ". Link or dlopen() the library that registers them before load_exported(), or export "
            "after run_decompositions().");
  }
  try {
    verify(result, values);
  } catch (const Error& error) {
    archive.damaged(error.what());
  }
  return result;
}

}  // namespace torchrig::detail
