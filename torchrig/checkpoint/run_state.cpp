#include "torchrig/checkpoint/run_state.h"

#include <torch/csrc/jit/serialization/pickle.h>

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/core/values.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/parallel/registry.h"

namespace torchrig::detail {
namespace {

// For each group, each parameter's name and whether it needs a gradient.
Json describe_groups(const torch::optim::Optimizer& optimizer, const RunTensors& run) {
  Json groups = Json::array();
  for (const auto& group : optimizer.param_groups()) {
    Json& members = groups.emplace_back(Json::array());
    for (const at::Tensor& parameter : group.params())
      members.push_back(Json::array({run.name_of(parameter), parameter.requires_grad()}));
  }
  return groups;
}

bool is_kept_equal(const at::Tensor& parameter) {
  return Claim::team_of(parameter) != nullptr || replica_of(parameter) != nullptr;
}

bool may_differ(const torch::optim::Optimizer& optimizer) {
  bool has_own = false;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (Claim::team_of(parameter) != nullptr) return false;
      has_own = has_own || !is_kept_equal(parameter);
    }
  }
  return has_own;
}

}  // namespace

RunState::RunState(std::vector<CheckpointPart> parts) {
  std::map<std::string, int> counts;
  for (CheckpointPart& part : parts) {
    const int count = ++counts[part.kind];
    std::string name = count == 1 ? part.kind : concat(part.kind, count);
    parts_.emplace(std::move(name), std::move(part));
  }
}

void RunState::track(const std::string& name, CheckpointPart access, bool is_plain) {
  if (name.starts_with('$') ||
      !values_.emplace(name, TrackedValue(name, std::move(access), is_plain)).second)
    fail("The name ", quote(name), " is tracked already, or starts with $. Choose another.");
}

void RunState::note_start_of_values() {
  for (auto& entry : values_) entry.second.note_start();
}

std::vector<at::Tensor> RunState::parameters() const {
  std::vector<at::Tensor> all;
  const RunTensors run(parts_);
  for (const auto& entry : run.entries()) {
    if (!entry->is_buffer) all.push_back(entry->tensor);
  }
  return all;
}

std::vector<std::pair<std::string, c10::IValue>> RunState::unreplicated(
    const RunTensors& run) const {
  std::vector<std::pair<std::string, c10::IValue>> all;
  for (const auto& entry : run.entries()) {
    if (entry->is_buffer || !is_kept_equal(entry->tensor))
      all.emplace_back(entry.key(), entry->tensor);
  }
  for (const auto& [name, part] : parts_) {
    if (!part.module && !part.per_rank &&
        (part.optimizer == nullptr || may_differ(*part.optimizer)))
      all.emplace_back(name, part.get());
  }
  return all;
}

std::string RunState::fingerprints() const {
  Json all = Json::object();
  for (const auto& [name, value] : unreplicated(RunTensors(parts_)))
    all[name] = fingerprint(value, name);
  return dump_json(all);
}

Json RunState::own_state(int rank, const RunTensors& run, NamedTensors& tensors) const {
  const std::string path = concat("ranks.", rank, '.');
  Json own{{"random", encode_value(random_state_value(), path + "random", tensors)},
           {"values", Json::object()},
           {"bindings", Json::object()},
           {"tensors", Json::object()},
           {kOwnParts, Json::object()}};
  Owners owners(run);
  for (const auto& entry : values_) entry.second.add_kept(nullptr, owners);
  for (const auto& [name, tracked] : values_) {
    const c10::IValue value = tracked.get();
    own["values"][name] =
        encode_value(value, concat(path, "values.", name), tensors, KeyOrder::kKept);
    own["bindings"][name] = tracked.bindings(value, owners);
  }
  for (const auto& [name, part] : parts_) {
    if (part.per_rank) own[kOwnParts][name] = encode_value(part.get(), path + name, tensors);
  }
  return own;
}

std::string RunState::pack_own_state(int rank, const std::string& of_rank_zero) const {
  const RunTensors run(parts_);
  NamedTensors tensors;
  Json own = own_state(rank, run, tensors);
  const Json theirs = Json::parse(of_rank_zero);
  for (const auto& [name, value] : unreplicated(run)) {
    if (theirs.value(name, "") != fingerprint(value, name))
      own[parts_.contains(name) ? kOwnParts : "tensors"][name] =
          encode_value(value, concat("ranks.", rank, '.', name), tensors);
  }
  // A pickled tensor is loaded on its own device, which would make rank 0 open them all. It also
  // takes its whole storage along.
  const Dict copies = make_dict();
  for (const auto& item : tensors) {
    const at::Tensor plain = plain_cpu(*item);
    copies.insert(item.key(), plain.storage().nbytes() > plain.nbytes() ? plain.clone() : plain);
  }
  const std::vector<char> bytes =
      torch::jit::pickle_save(c10::ivalue::Tuple::create(dump_json(own), copies));
  return {bytes.begin(), bytes.end()};
}

Snapshot RunState::snapshot(int rank, const std::vector<std::string>& packed) const {
  // All collectives come before anything that can fail on rank 0 alone.
  std::map<std::string, c10::IValue> states;
  for (const auto& [name, part] : parts_)
    states[name] = part.module ? c10::IValue(name + ".safetensors") : part.get();
  if (rank > 0) return {};

  const RunTensors run(parts_);
  Snapshot snapshot{
      .state = {{"parts", Json::object()}, {"groups", Json::object()}, {"tensors", Json::object()}},
      .files = {}};
  NamedTensors& tensors = snapshot.files[kTensorFile];
  for (const auto& [name, part] : parts_) {
    snapshot.state["parts"][name] = encode_value(states[name], name, tensors);
    if (part.optimizer != nullptr)
      snapshot.state["groups"][name] = describe_groups(*part.optimizer, run);
    if (!part.module) continue;
    NamedTensors& file = snapshot.files[states[name].toStringRef()];
    for (const auto& item : state_dict(*part.module)) {
      if (item->layout() == at::kStrided) file.insert(item.key(), *item);
    }
  }
  for (const auto& entry : run.entries()) {
    if (entry->is_extra())
      snapshot.state["tensors"][entry.key()] =
          encode_value(entry->tensor.detach(), entry.key(), tensors);
  }
  snapshot.state["ranks"] = Json::array({own_state(0, run, tensors)});
  for (size_t r = 1; r < packed.size(); ++r) {
    const auto own =
        torch::jit::pickle_load(std::vector(packed[r].begin(), packed[r].end())).toTuple();
    snapshot.state["ranks"].push_back(Json::parse(own->elements()[0].toStringRef()));
    for (const auto& entry : own->elements()[1].toGenericDict())
      tensors.insert(entry.key().toStringRef(), entry.value().toTensor());
  }
  return snapshot;
}

}  // namespace torchrig::detail
