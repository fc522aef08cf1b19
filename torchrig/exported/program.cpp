#include "torchrig/exported/program.h"

#include <ATen/autocast_mode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/warnings.h"
#include "torchrig/exported/graph_reader.h"
#include "torchrig/exported/operands.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/graph/passes.h"
#include "torchrig/graph/regions.h"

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
          ", which cannot be run. Export only the forward pass, with tensors and numbers, and "
          "without operators that have side effects.");
}

}  // namespace

Program::Program(const Json& program, const Pt2Archive& archive)
    : layers_(std::make_shared<Layers>(archive.path())) {
  const Json& module = program.at("graph_module");
  const Json& graph = module.at("graph");
  const Json& inputs = module.at("signature").at("input_specs");
  const Json& outputs = module.at("signature").at("output_specs");
  for (const Json& entry : module.at("module_call_graph")) {
    // A module's later calls may be listed too, as NAME@1.
    if (const auto name = entry.at("fqn").get<std::string>(); name.find('@') == std::string::npos)
      layers_->add(name);
  }
  plain_ = read_graph(graph, device_at_export(graph, archive), archive, *layers_, values_);
  const auto is_spec = [](const Json& spec) { return spec.is_object() && spec.size() == 1; };
  if (plain_.inputs.size() != inputs.size() || plain_.outputs.size() != outputs.size() ||
      !std::ranges::all_of(inputs, is_spec) || !std::ranges::all_of(outputs, is_spec))
    archive.damaged("its graph has other inputs or outputs than its signature");
  bind_outputs(outputs, inputs_by_name(graph, inputs, plain_.inputs), archive);
  const std::vector<ValueId> constants = bind_inputs(inputs, archive);

  std::vector<bool> counters(values_.size());
  for (size_t i = 0; i < weights_.size(); ++i)
    counters[plain_.inputs[i]] = weights_[i].key == "num_batches_tracked";
  unify_batch_norms(plain_, values_.size(), *layers_);
  fixed_modes_ = follow_modes(plain_, values_, counters, *layers_);
  describe_layers();
  find_ties_without_values();
  remove_identities(plain_, values_);
  relax_views(plain_, values_);
  eliminate_dead_code(plain_);
  Graph folded = fold_constants(plain_, constants, values_);
  mark_last_uses(folded);
  folded_ = std::make_shared<Graph>(std::move(folded));
  recomputed_.resize(layers_->size());
  recompute(recomputed_);
}

// Leaves the graph with the weights and then the user's inputs, and returns the constants.
std::vector<ValueId> Program::bind_inputs(const Json& specs, const Pt2Archive& archive) {
  Payloads unused;
  for (auto& payload : archive.payloads()) unused.emplace(payload.stored.name, payload);
  const auto take = [&](const Json& name) {
    auto entry = unused.extract(name.get<std::string>());
    if (entry.empty()) archive.damaged("it has no values for " + quote(name.get<std::string>()));
    return std::move(entry.mapped());
  };
  std::vector<ValueId> weights;
  std::vector<ValueId> users;
  std::vector<ValueId> constants;
  std::vector<Pt2Archive::Payload> payloads;
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::string& kind = specs[i].begin().key();
    const ValueId value = plain_.inputs[i];
    values_[value].outlives_call = !is_users(specs[i]);
    if (is_users(specs[i])) {
      users.push_back(value);
    } else if (kind == "parameter" || kind == "buffer") {
      add_weight(take(specs[i].front().at(kind + "_name")), kind == "parameter", archive);
      weights.push_back(value);
    } else if (kind == "tensor_constant") {
      payloads.push_back(take(specs[i].front().at("tensor_constant_name")));
      constants.push_back(value);
    } else {
      reject_spec(specs[i], archive);
    }
  }
  for (const auto& [name, payload] : unused) {
    if (!payload.is_state) continue;
    add_weight(payload, payload.is_parameter, archive);
    weights.push_back(values_.size());
    values_.push_back({.is_tensor = true, .outlives_call = true});
  }
  plain_.inputs = std::move(weights);
  plain_.inputs.insert(plain_.inputs.end(), users.begin(), users.end());
  std::vector<const Pt2Archive::Payload*> to_read;
  to_read.reserve(payloads.size());
  for (const auto& payload : payloads) to_read.push_back(&payload);
  constants_ = read_payloads(to_read, true, archive);
  return constants;
}

void Program::add_weight(Pt2Archive::Payload payload, bool is_parameter,
                         const Pt2Archive& archive) {
  const std::string name = payload.stored.name;
  const size_t dot = name.rfind('.');
  if (name.empty() || dot + 1 == name.size()) archive.damaged("a weight has no name");
  weights_.push_back({std::move(payload),
                      dot == std::string::npos ? 0 : layers_->add(name.substr(0, dot)),
                      name.substr(dot + 1), is_parameter});
}

// After run_decompositions(), what the program writes to is among its outputs.
void Program::bind_outputs(const Json& specs, const std::map<std::string, ValueId>& inputs,
                           const Pt2Archive& archive) {
  static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
  // A new value may be another target, or a view of one, so those are copied before any write.
  std::vector<bool> is_fresh(values_.size());
  for (const Node& node : plain_.nodes) {
    for (const ValueId value : results_of(node))
      is_fresh[value] =
          node.kind == Node::Kind::Operator &&
          std::ranges::count(node.op().schema().returns(), nullptr, &c10::Argument::alias_info) ==
              std::ssize(node.op().schema().returns());
  }
  std::vector<Node> writes;
  std::vector<Operand> users;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (is_users(specs[i])) {
      users.push_back(plain_.outputs[i]);
      continue;
    }
    std::string kind = specs[i].begin().key();
    if (!kind.ends_with("_mutation")) reject_spec(specs[i], archive);
    kind.resize(kind.rfind('_'));
    const bool is_input = kind == "user_input";
    const auto target = inputs.find((is_input ? "input " : "state ") +
                                    specs[i].front().at(kind + "_name").get<std::string>());
    if (target == inputs.end()) archive.damaged("it writes to an input that it has not");
    Operand source = plain_.outputs[i];
    if (source.reads_value() && !is_fresh[source.value]) {
      Node& copying = plain_.nodes.emplace_back(operator_node(clone));
      copying.operands[0] = std::exchange(source, Operand::reading(values_.size()));
      copying.results = {{{source.value}}};
      values_.push_back(values_[copying.operands[0].value]);
    }
    writes.push_back({.kind = is_input ? Node::Kind::WriteInput : Node::Kind::WriteState,
                      .operands = {Operand::reading(target->second), source}});
  }
  std::ranges::move(writes, std::back_inserter(plain_.nodes));
  plain_.outputs = std::move(users);
}

void Program::describe_layers() {
  Layers& layers = *layers_;
  std::unordered_map<ValueId, uint32_t> owners;
  for (size_t i = 0; i < weights_.size(); ++i) owners[plain_.inputs[i]] = weights_[i].layer;
  for (const Graph* graph : graphs_in(plain_)) {
    for (const Node& node : graph->nodes) {
      if (node.calls("aten::batch_norm")) layers[node.layer()].is_batch_norm = true;
      const Operand* sparse = node.argument("sparse");
      const Operand* weight = node.argument("weight");
      if (sparse != nullptr && weight != nullptr && sparse->constant.isBool() &&
          sparse->constant.toBool())
        layers[owners.contains(weight->value) ? owners[weight->value] : node.layer()]
            .has_sparse_gradient = true;
    }
  }
  // A module that calls the operator may have other buffers, which are not equal among ranks.
  for (const Weight& weight : weights_) {
    if (!weight.is_parameter && !weight.key.starts_with("running_") &&
        weight.key != "num_batches_tracked")
      layers[weight.layer].is_batch_norm = false;
  }
}

// The file does not say which meta tensors were one. But the graph reads only one name of a tie, so
// a layer that computes with another's weight, in place of its own, shows it.
void Program::find_ties_without_values() {
  const std::vector<uint32_t> reads = count_reads(plain_, values_.size());
  std::unordered_map<ValueId, const Weight*> read;
  std::multimap<uint32_t, Weight*> unread;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (weights_[i].payload.stored.blob) continue;
    if (reads[plain_.inputs[i]] > 0) {
      read[plain_.inputs[i]] = &weights_[i];
    } else {
      unread.emplace(weights_[i].layer, &weights_[i]);
    }
  }
  for (const Node& node : plain_.nodes) {
    for (const ValueId value : reads_of(node)) {
      const auto used = read.find(value);
      if (used == read.end() || used->second->layer == node.layer()) continue;
      const auto [first, last] = unread.equal_range(node.layer());
      const auto own = std::find_if(first, last, [&](const auto& entry) {
        return entry.second->key == used->second->key &&
               entry.second->payload.stored.sizes == used->second->payload.stored.sizes;
      });
      if (own == last) continue;
      own->second->payload.record = used->second->payload.record;
      unread.erase(own);
    }
  }
  std::vector<std::string> unsure;
  for (const auto& entry : unread) {
    if (entry.second->is_parameter) unsure.push_back(quote(entry.second->payload.stored.name));
  }
  if (!unsure.empty()) {
    rank_zero_warn_once(
        "A program from the meta device does not show whether these unused parameters are tied to "
        "others: " +
        comma_list(unsure, 10) + ". If so, call tie() before you load the weights.");
  }
}

bool Program::recompute(const std::vector<bool>& chosen) {
  bool runs_one = false;
  for (const Graph* each : graphs_in(plain_)) {
    for (const Node& node : each->nodes)
      runs_one = runs_one ||
                 std::ranges::any_of(node.layers, [&](uint32_t layer) { return chosen[layer]; });
  }
  for (size_t i = 0; i < chosen.size(); ++i) recomputed_[i] = recomputed_[i] || chosen[i];
  Graph graph = plain_;
  add_recomputation(graph, recomputed_, values_);
  mark_last_uses(graph);
  graph_ = std::make_shared<Graph>(std::move(graph));
  return runs_one;
}

void Program::warn_of_fixed_modes(const std::vector<bool>& is_training) const {
  for (const auto& [layer, training, warning] : fixed_modes_) {
    if (is_training[layer] == training && !has_warned_[training ? 1 : 0].exchange(true))
      rank_zero_warn(warning);
  }
}

const std::vector<c10::IValue>& Program::constants_for(c10::Device device) const {
  const bool casts = at::autocast::is_autocast_available(device.type()) &&
                     at::autocast::is_autocast_enabled(device.type());
  const ConstantsKey key{
      device.type(), device.index(),
      casts ? at::autocast::get_autocast_dtype(device.type()) : at::ScalarType::Undefined};
  const std::scoped_lock lock(mutex_);
  if (const auto found = placed_.find(key); found != placed_.end()) return found->second;
  const NoInterception hidden;
  const c10::InferenceMode for_training_too(false);
  std::vector<c10::IValue> inputs;
  inputs.reserve(constants_.size());
  for (const at::Tensor& constant : constants_) inputs.emplace_back(constant.to(device));
  const auto setting = std::make_shared<CallSetting>(
      CallSetting{folded_, layers_, values_.size(), device, std::vector<bool>(layers_->size())});
  std::vector<c10::IValue> outputs = interpret(setting, std::move(inputs));
  // Later calls may be on other streams.
  if (has_streams(device) && !outputs.empty()) wait_on_host(record_event(current_stream(device)));
  return placed_[key] = std::move(outputs);
}

std::vector<c10::IValue> Program::run(std::vector<c10::IValue> inputs, c10::Device device,
                                      std::vector<bool> is_training) const {
  warn_of_fixed_modes(is_training);
  const std::vector<c10::IValue>& constants = constants_for(device);
  inputs.insert(inputs.end(), constants.begin(), constants.end());
  return interpret(std::make_shared<CallSetting>(CallSetting{graph_, layers_, values_.size(),
                                                             device, std::move(is_training)}),
                   std::move(inputs));
}

}  // namespace torchrig::detail
