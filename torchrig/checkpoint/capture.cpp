#include "torchrig/checkpoint/capture.h"

#include "torchrig/checkpoint/value_codec.h"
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

Capture::Capture(const Run& run, int rank, int ranks)
    : run_(run), rank_(rank), tensors_(run.parts()), shards_(ranks) {
  for (const auto& [name, part] : run.parts()) {
    if (part.wrapper != nullptr) {
      states_[name] =
          state_in_shards(*part.wrapper, std::bind_front(&OwnShards::stand_in, &shards_));
    } else if (!part.module) {
      states_[name] = part.get();
    }
  }
}

std::vector<std::pair<std::string, c10::IValue>> Capture::unreplicated() const {
  std::vector<std::pair<std::string, c10::IValue>> all;
  for (const auto& entry : tensors_.entries()) {
    if (entry->is_buffer || !is_kept_equal(entry->tensor))
      all.emplace_back(entry.key(), entry->tensor);
  }
  for (const auto& [name, state] : states_) {
    const CheckpointPart& part = run_.parts().at(name);
    if (!part.per_rank && (part.optimizer == nullptr || may_differ(*part.optimizer)))
      all.emplace_back(name, state);
  }
  return all;
}

std::string Capture::fingerprints() const {
  Json all = Json::object();
  for (const auto& [name, value] : unreplicated()) all[name] = fingerprint(value, name);
  return dump_json(all);
}

Json Capture::common_state(NamedTensors& tensors) {
  Json common{{"parts", Json::object()}, {"groups", Json::object()}, {"tensors", Json::object()}};
  for (const auto& [name, state] : states_) {
    const CheckpointPart& part = run_.parts().at(name);
    if (!part.per_rank)
      common["parts"][name] = encode_value(state, name, tensors, KeyOrder::kAny, &shards_);
    if (part.optimizer != nullptr)
      common["groups"][name] = describe_groups(*part.optimizer, tensors_);
  }
  for (const auto& entry : tensors_.entries()) {
    if (entry->is_extra())
      common["tensors"][entry.key()] = encode_value(entry->tensor.detach(), entry.key(), tensors);
  }
  return common;
}

Json Capture::own_state(const std::string& of_rank_zero, NamedTensors& tensors) const {
  Json own{{"random", encode_value(random_state_value(), "random", tensors)},
           {"values", Json::object()},
           {"bindings", Json::object()},
           {"tensors", Json::object()},
           {"parts", Json::object()}};
  Owners owners(tensors_);
  for (const auto& entry : run_.values()) entry.second.add_kept(nullptr, owners);
  for (const auto& [name, tracked] : run_.values()) {
    const c10::IValue value = tracked.get();
    own["values"][name] = encode_value(value, "values." + name, tensors, KeyOrder::kKept);
    own["bindings"][name] = tracked.bindings(value, owners);
  }
  for (const auto& [name, state] : states_) {
    if (run_.parts().at(name).per_rank)
      own["parts"][name] = encode_value(state, "own." + name, tensors);
  }
  if (rank_ == 0) return own;
  const Json theirs = Json::parse(of_rank_zero);
  for (const auto& [name, value] : unreplicated()) {
    if (theirs.value(name, "") != fingerprint(value, name))
      own[states_.contains(name) ? "parts" : "tensors"][name] =
          encode_value(value, "own." + name, tensors);
  }
  return own;
}

void Capture::add_modules(Snapshot& snapshot) const {
  for (const auto& [name, part] : run_.parts()) {
    if (part.module) snapshot.sets[name];
  }
  for (const auto& entry : tensors_.entries()) {
    if (entry->is_extra()) continue;
    const size_t slash = entry.key().find('/');
    TensorSet& set = snapshot.sets.at(entry.key().substr(0, slash));
    const std::string name = entry.key().substr(slash + 1);
    set.tensors.insert(name, entry->tensor.detach());
    if (!entry->is_buffer && !entry->tensor.requires_grad()) set.frozen.insert(name);
  }
}

Snapshot Capture::snapshot(const std::string& of_rank_zero) {
  Snapshot snapshot;
  // The other ranks lay this out too, which gives their shards the same names.
  NamedTensors common_tensors;
  Json common = common_state(common_tensors);
  if (rank_ == 0) {
    snapshot.documents[kCommonStem] = std::move(common);
    snapshot.sets[kCommonStem].tensors = std::move(common_tensors);
    add_modules(snapshot);
  }
  NamedTensors& own = snapshot.sets[stem_of_rank(rank_)].tensors = shards_.named();
  snapshot.documents[stem_of_rank(rank_)] = own_state(of_rank_zero, own);
  return snapshot;
}

}  // namespace torchrig::detail
