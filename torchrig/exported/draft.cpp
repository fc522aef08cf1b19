#include "torchrig/exported/draft.h"

#include <set>

#include "torchrig/exported/graph_reader.h"
#include "torchrig/exported/operands.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

// The device of the first weight, or else of the first input.
c10::Device device_at_export(const Json& graph, const Pt2Archive& archive) {
  for (const Json& input : graph.at("inputs")) {
    if (!input.contains("as_tensor")) continue;
    const Json& meta = graph.at("tensor_values").at(*value_name(input));
    return read_constant({{"as_device", meta.at("device")}}, archive).toDevice();
  }
  return at::kCPU;
}

// What each input is called where an output says that it was written to.
std::map<std::string, ValueId> inputs_by_name(const Json& graph, const Json& specs,
                                              const std::vector<ValueId>& inputs) {
  std::map<std::string, ValueId> by_name;
  for (size_t i = 0; i < specs.size(); ++i) {
    for (const auto& [kind, spec] : specs[i].items()) {
      if (kind == "parameter" || kind == "buffer")
        by_name["state " + spec.at(kind + "_name").get<std::string>()] = inputs[i];
    }
    if (const std::string* name = value_name(graph.at("inputs").at(i)))
      by_name["input " + *name] = inputs[i];
  }
  return by_name;
}

[[noreturn]] void reject_spec(const Json& spec, const Pt2Archive& archive) {
  fail_on(archive.path(), "its program has an input or output of the kind ",
          quote(spec.items().begin().key()),
          ", which cannot be run. Export only the forward pass, with tensors and numbers.");
}

CallForm read_form(const Json& module, const Pt2Archive& archive) {
  const Json& call = module.at("module_call_graph").at(0).at("signature");
  const Json named_tuples = module.value("treespec_namedtuple_fields", Json::object());
  const Json names = call.value("forward_arg_names", Json());
  return {Structure::parse(call.at("in_spec"), named_tuples, archive),
          names.is_null() ? std::vector<std::string>() : names.get<std::vector<std::string>>(),
          Structure::parse(call.at("out_spec"), named_tuples, archive), archive};
}

// The graph still has all inputs and outputs that the file lists.
std::shared_ptr<const ProgramInterface> read_interface(const Json& program, const Draft& draft) {
  const Json& module = program.at("graph_module");
  CallForm form = read_form(module, draft.archive);
  const auto of_user = [&](const char* side, const char* kinds, const std::vector<Operand>& all,
                           const std::vector<std::string>& names) {
    const Json& specs = module.at("signature").at(kinds);
    if (std::ranges::count_if(specs, is_users) != std::ssize(names))
      draft.archive.damaged("its graph has other inputs or outputs than its signature");
    std::vector<DeclaredValues::Value> values;
    for (size_t i = 0; i < specs.size(); ++i) {
      if (!is_users(specs[i])) continue;
      const Json& argument = module.at("graph").at(side).at(i);
      DeclaredValues::Value& value = values.emplace_back(names[values.size()]);
      if (value_name(argument) == nullptr) {
        value.fixed = read_constant(argument, draft.archive);
      } else if (value.type = draft.values.at(all[i].value); !value.type.is_typed()) {
        draft.archive.damaged(quote(value.name) + " has no type");
      }
    }
    return values;
  };
  std::vector<Operand> inputs;
  std::ranges::transform(draft.graph.inputs, std::back_inserter(inputs), Operand::reading);
  DeclaredValues declared;
  declared.inputs = of_user("inputs", "input_specs", inputs, form.input_names());
  declared.outputs = of_user("outputs", "output_specs", draft.graph.outputs, form.output_names());
  for (const auto& [size, range] : program.at("range_constraints").items()) {
    const auto limit = [&](const char* key, int64_t otherwise) {
      return range.at(key).is_number() ? range.at(key).template get<int64_t>() : otherwise;
    };
    if (const Size key = Size::parse(size); !key.is_unknown())
      declared.ranges[key.text()] = {limit("min_val", 0), limit("max_val", INT64_MAX)};
  }
  declared.guards = program.value("guards_code", std::vector<std::string>());
  return std::make_shared<ProgramInterface>(ProgramInterface{std::move(form), Signature(declared)});
}

// After run_decompositions(), what the program writes to is among its outputs.
void bind_outputs(Draft& draft, const Json& specs, const std::map<std::string, ValueId>& inputs) {
  static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
  Graph& graph = draft.graph;
  // A new value may be another target, or a view of one, so those are copied before any write.
  std::vector<bool> is_fresh(draft.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId value : results_of(node))
      is_fresh[value] =
          traits_of(node).memory == OperatorTraits::Memory::Declared &&
          std::ranges::none_of(node.op().schema().returns(), &c10::Argument::alias_info);
  }
  std::vector<Node> writes;
  std::vector<Operand> users;
  for (size_t i = 0; i < specs.size(); ++i) {
    std::string kind = specs[i].begin().key();
    if (is_users(specs[i])) users.push_back(graph.outputs[i]);
    if (is_users(specs[i]) || kind == "token") continue;
    if (!kind.ends_with("_mutation")) reject_spec(specs[i], draft.archive);
    kind.resize(kind.rfind('_'));
    const bool is_input = kind == "user_input";
    const auto target = inputs.find((is_input ? "input " : "state ") +
                                    specs[i].front().at(kind + "_name").get<std::string>());
    if (target == inputs.end()) draft.archive.damaged("it writes to an input that it has not");
    Operand source = graph.outputs[i];
    if (source.reads_value() && !is_fresh[source.value]) {
      Node& copying = graph.nodes.emplace_back(operator_node(clone));
      copying.operands[0] = std::exchange(source, Operand::reading(draft.values.size()));
      copying.results = {{{source.value}}};
      draft.values.push_back(draft.values[copying.operands[0].value]);
    }
    writes.push_back({.kind = is_input ? Node::Kind::WriteInput : Node::Kind::WriteState,
                      .operands = {Operand::reading(target->second), source}});
  }
  std::ranges::move(writes, std::back_inserter(graph.nodes));
  graph.outputs = std::move(users);
}

// A token only orders the operators that have effects, so any tensor will do for one.
Node token_node(ValueId token) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::scalar_tensor", "");
  Node node = operator_node(op);
  node.operands[0] = Operand::of(0);
  node.results = {{{token}}};
  return node;
}

void bind_inputs(Draft& draft, const Json& specs, Layers& layers) {
  const Pt2Archive& archive = draft.archive;
  std::map<std::string, Pt2Archive::Payload> stored;
  std::set<std::string> used;
  for (auto& payload : archive.payloads()) stored.emplace(payload.stored.name, payload);
  const std::vector<ValueId> listed = std::exchange(draft.graph.inputs, {});
  const auto add = [&](Pt2Archive::Payload payload, Draft::Role role, ValueId value) {
    const std::string& name = payload.stored.name;
    if (name.empty() || name.ends_with('.')) archive.damaged("a weight has no name");
    const size_t dot = name.rfind('.');
    const bool is_in_root = dot == std::string::npos || role == Draft::Role::Constant;
    draft.owners.push_back(is_in_root ? 0 : layers.add(name.substr(0, dot)));
    draft.payloads.push_back(std::move(payload));
    draft.roles.push_back(role);
    draft.values[value].outlives_call = true;
    draft.graph.inputs.push_back(value);
  };
  static const std::map<std::string, Draft::Role> roles{{"parameter", Draft::Role::Parameter},
                                                        {"buffer", Draft::Role::Buffer},
                                                        {"tensor_constant", Draft::Role::Constant}};
  std::vector<ValueId> users;
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::string& kind = specs[i].begin().key();
    if (is_users(specs[i])) {
      users.push_back(listed[i]);
    } else if (kind == "token") {
      draft.graph.nodes.insert(draft.graph.nodes.begin(), token_node(listed[i]));
    } else if (roles.contains(kind)) {
      const auto name = archive.prefix() + specs[i].front().at(kind + "_name").get<std::string>();
      // Our exporter gives equal literals one name.
      const auto found = stored.find(name);
      if (found == stored.end() || (!used.insert(name).second && kind != "tensor_constant"))
        archive.damaged("it has no values for " + quote(name));
      add(found->second, roles.at(kind), listed[i]);
    } else {
      reject_spec(specs[i], archive);
    }
  }
  for (const auto& [name, payload] : stored) {
    if (!payload.is_state || used.contains(name)) continue;
    draft.values.push_back({.name = name, .is_tensor = true});
    add(payload, payload.is_parameter ? Draft::Role::Parameter : Draft::Role::Buffer,
        draft.values.size() - 1);
  }
  draft.graph.inputs.insert(draft.graph.inputs.end(), users.begin(), users.end());
}

}  // namespace

Draft::Draft(const Pt2Archive& source, const std::string& record, Layers& layers)
    : archive(source) {
  const Json program = archive.read_program(record);
  const Json& module = program.at("graph_module");
  const Json& json = module.at("graph");
  const Json& inputs = module.at("signature").at("input_specs");
  const Json& outputs = module.at("signature").at("output_specs");
  for (const Json& entry : module.at("module_call_graph")) {
    // A module's later calls may be listed too, as NAME@1.
    std::string name = archive.prefix() + entry.at("fqn").get<std::string>();
    if (name == archive.prefix() && !name.empty()) name.pop_back();
    if (name.find('@') == std::string::npos) layers.add(name);
  }
  graph = read_graph(json, device_at_export(json, archive), archive, layers, values);
  const auto is_spec = [](const Json& spec) { return spec.is_object() && spec.size() == 1; };
  if (graph.inputs.size() != inputs.size() || graph.outputs.size() != outputs.size() ||
      !std::ranges::all_of(inputs, is_spec) || !std::ranges::all_of(outputs, is_spec))
    archive.damaged("its graph has other inputs or outputs than its signature");
  interface = read_interface(program, *this);
  bind_outputs(*this, outputs, inputs_by_name(json, inputs, graph.inputs));
  bind_inputs(*this, inputs, layers);
}

std::string key_of(const Pt2Archive::Payload& payload) {
  return payload.stored.name.substr(payload.stored.name.rfind('.') + 1);
}

}  // namespace torchrig::detail
