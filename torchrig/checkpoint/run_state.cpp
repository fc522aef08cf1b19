#include "torchrig/checkpoint/run_state.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/comm/current.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/file.h"
#include "torchrig/module/parameters.h"
#include "torchrig/module/state_dict.h"

namespace torchrig::detail {
namespace {

constexpr const char* kStateTensors = "state.safetensors";
// The key of the per-rank parts in format version 1.
constexpr const char* kPerRankParts = "loaders";

// Where this rank has what was on the saving rank's accelerator.
at::Device own_accelerator() {
  if (works_on_cpu()) return at::kCPU;
  const at::Device of_world = current_device();
  return of_world.is_cpu() ? at::accelerator::getAccelerator().value_or(at::kCPU) : of_world;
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

void RunState::track(const std::string& name, CheckpointPart value) {
  if (name.starts_with('$') || !values_.emplace(name, std::move(value)).second)
    fail("The name ", quote(name), " is tracked already, or starts with $. Choose another.");
}

std::vector<at::Tensor> RunState::parameters() const {
  std::vector<at::Tensor> all;
  for (const auto& [name, part] : parts_) {
    if (part.module) std::ranges::copy(torchrig::parameters(*part.module), std::back_inserter(all));
    if (part.optimizer == nullptr) continue;
    for (const auto& group : part.optimizer->param_groups())
      std::ranges::copy(group.params(), std::back_inserter(all));
  }
  return all;
}

c10::IValue RunState::own_state() const {
  const Dict tracked = make_dict();
  const Dict on_device = make_dict();
  for (const auto& [name, part] : values_) {
    const c10::IValue value = part.get();
    tracked.insert(name, value);
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
      on_device.insert(name, true);
  }
  const Dict per_rank = make_dict();
  for (const auto& [name, part] : parts_) {
    if (part.per_rank) per_rank.insert(name, part.get());
  }
  return make_dict({{"random", random_state_value()},
                    {"values", tracked},
                    {"on_device", on_device},
                    {kPerRankParts, per_rank}});
}

std::string RunState::pack_own_state(int rank) const {
  // A pickled tensor is loaded on its own device, which would make rank 0 open them all.
  NamedTensors tensors;
  const Json state = encode_value(own_state(), concat("ranks.", rank), tensors);
  for (auto& item : tensors) item.value() = plain_cpu(item.value());
  const std::vector<char> bytes = torch::jit::pickle_save(decode_value(state, tensors));
  return {bytes.begin(), bytes.end()};
}

Snapshot RunState::snapshot(int rank, const std::vector<std::string>& packed) const {
  Snapshot snapshot{.state = {{"parts", Json::object()}, {"ranks", Json::array()}}, .files = {}};
  NamedTensors& tensors = snapshot.files[kStateTensors];
  for (const auto& [name, part] : parts_) {
    const c10::IValue value = part.module ? c10::IValue(name + ".safetensors") : part.get();
    if (rank > 0) continue;
    snapshot.state["parts"][name] = encode_value(value, name, tensors);
    if (part.module) snapshot.files[value.toStringRef()] = state_dict(*part.module);
  }
  for (size_t r = 0; rank == 0 && r < packed.size(); ++r) {
    const c10::IValue value =
        r == 0 ? own_state()
               : torch::jit::pickle_load(std::vector(packed[r].begin(), packed[r].end()));
    snapshot.state["ranks"].push_back(encode_value(value, concat("ranks.", r), tensors));
  }
  return snapshot;
}

void RunState::restore(const std::filesystem::path& checkpoint, int rank) const {
  const Json state = read_json(InputFile(checkpoint / CheckpointFolder::kStateFile));
  const NamedTensors tensors = load_tensors(checkpoint / kStateTensors);
  for (const auto& entry : parts_) {
    if (!state.at("parts").contains(entry.first)) {
      fail_on(checkpoint, "it has no ", entry.first,
              ". Give Checkpoints the parts that it was saved with.");
    }
  }
  // A rank that is new to the job takes the values of rank 0, and keeps its own generators.
  const bool is_new = std::cmp_greater_equal(rank, state.at("ranks").size());
  const c10::IValue own = decode_value(state["ranks"].at(is_new ? 0 : rank), tensors);
  for (const auto& [name, part] : parts_) {
    if (part.module) {
      load(*part.module, checkpoint / (name + ".safetensors"));
    } else {
      part.set(part.per_rank ? lookup(lookup(own, kPerRankParts), name)
                             : decode_value(state["parts"][name], tensors));
    }
  }
  const Dict tracked = lookup(own, "values").toGenericDict();
  for (const auto& [name, value] : values_) {
    if (!tracked.contains(name)) {
      rank_zero_warn("The checkpoint has no value " + quote(name) + ", so it stays as it is.");
      continue;
    }
    try {
      const c10::IValue saved = tracked.at(name);
      const c10::IValue on_device = lookup(own, "on_device");
      const bool moves = !on_device.isNone() && !lookup(on_device, name).isNone();
      value.set(moves ? saved.toTensor().to(own_accelerator()) : saved);
    } catch (const c10::Error&) {
      fail_on(checkpoint, "its value ", quote(name), " has another type than the tracked one.");
    }
  }
  if (!is_new) set_random_state_value(lookup(own, "random"));
}

}  // namespace torchrig::detail
