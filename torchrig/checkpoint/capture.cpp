#include "torchrig/checkpoint/capture.h"

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/io/share_list.h"
#include "torchrig/sharding/share_holders.h"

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

}  // namespace

Capture::Capture(const Run& run, int rank, int ranks)
    : run_(run), rank_(rank), tensors_(run.parts()), shards_(rank, ranks) {
  for (const auto& [name, part] : run.parts()) {
    if (part.wrapper != nullptr) {
      states_[name] =
          state_in_shards(*part.wrapper, std::bind_front(&OwnShards::placeholder, &shards_));
    } else if (!part.module) {
      states_[name] = part.get();
    }
  }
}

std::vector<std::pair<std::string, c10::IValue>> Capture::unreplicated() const {
  std::vector<std::pair<std::string, c10::IValue>> all;
  for (const auto& entry : tensors_.entries()) {
    if (!Share::of(entry->tensor) && (entry->is_buffer || !is_kept_equal(entry->tensor)))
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
    if (!entry->is_extra()) continue;
    const auto share = Share::of(entry->tensor);
    common["tensors"][entry.key()] = encode_value(
        share ? shards_.placeholder(entry->tensor, share->values()) : entry->tensor.detach(),
        entry.key(), tensors, KeyOrder::kAny, &shards_);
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
  for (const auto& [name, part] : run_.parts()) {
    if (const auto decay = part.ema ? changed_decay(*part.ema) : std::nullopt)
      own["decays"][name] = *decay;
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

void Capture::add_module(const std::string& part, Snapshot& snapshot) const {
  std::vector<std::pair<std::string, const RunTensors::Entry*>> entries;
  const ShareHolders* holders = nullptr;
  for (const auto& entry : tensors_.entries()) {
    if (entry->is_extra() || !entry.key().starts_with(part + '/')) continue;
    entries.emplace_back(entry.key().substr(part.size() + 1), &*entry);
    const auto share = Share::of(entry->tensor);
    if (!share) continue;
    if (holders != nullptr && holders->first_team() != ShareHolders::of(*share).first_team())
      fail("The part ", quote(part),
           " is fully sharded in two ways. add() its modules one by one.");
    holders = &ShareHolders::of(*share);
  }
  if (holders != nullptr ? !holders->is_in_first_team() : rank_ > 0) return;
  const auto stem_of_share = [&](int number) { return concat(part, ".share-", number); };
  std::vector<std::string> files;
  for (int number = 0; holders != nullptr && number < holders->team().size(); ++number)
    files.push_back(stem_of_share(number) + ".safetensors");
  ShareList list(files);
  TensorSet& set = snapshot.sets[holders != nullptr ? stem_of_share(holders->team().rank()) : part];
  for (const auto& [name, entry] : entries) {
    const auto share = Share::of(entry->tensor);
    share ? list.add_shares(name, entry->tensor) : list.add_whole(name);
    if (!share && rank_ > 0) continue;
    set.tensors.insert(name, share ? share->values() : entry->tensor.detach());
    if (!entry->is_buffer && !entry->tensor.requires_grad()) set.frozen.insert(name);
  }
  if (holders != nullptr && rank_ == 0) snapshot.documents[stem_of_share_list(part)] = list.json();
}

Snapshot Capture::snapshot(const std::string& of_rank_zero) {
  Snapshot snapshot;
  // The other ranks lay this out too, which gives their shards the same names.
  NamedTensors common_tensors;
  Json common = common_state(common_tensors);
  if (rank_ == 0) {
    snapshot.documents[kCommonStem] = std::move(common);
    snapshot.sets[kCommonStem].tensors = std::move(common_tensors);
  }
  for (const auto& [name, part] : run_.parts()) {
    if (part.module) add_module(name, snapshot);
  }
  snapshot.has_shares = std::ranges::any_of(
      tensors_.entries(), [](const auto& entry) { return Share::of(entry->tensor) != nullptr; });
  NamedTensors& own = snapshot.sets[stem_of_rank(rank_)].tensors = shards_.named();
  snapshot.documents[stem_of_rank(rank_)] = own_state(of_rank_zero, own);
  return snapshot;
}

}  // namespace torchrig::detail
