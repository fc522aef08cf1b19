#include "torchrig/checkpoint/restoration.h"

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/values.h"
#include "torchrig/io/file.h"
#include "torchrig/module/key_matching.h"

namespace torchrig::detail {
namespace {

// Null if there is none, as in a checkpoint from before that key.
const Json& member(const Json& object, std::string_view key) {
  static const Json none;
  return object.contains(key) ? object[key] : none;
}

}  // namespace

Restoration::Restoration(const RunState& run, std::filesystem::path checkpoint, int rank,
                         Undo& undo)
    : run_(run),
      checkpoint_(std::move(checkpoint)),
      rank_(rank),
      undo_(undo),
      state_(read_json(InputFile(checkpoint_ / CheckpointFolder::kStateFile))),
      tensors_(load_tensors(checkpoint_ / RunState::kTensorFile)) {}

// A rank that is new to the job takes the state of rank 0, but keeps its own generators.
const Json& Restoration::own() const {
  const Json& ranks = state_.at("ranks");
  return ranks.at(std::cmp_less(rank_, ranks.size()) ? rank_ : 0);
}

at::Tensor Restoration::saved_apart(const std::string& name) const {
  for (const Json* state : {&own(), &state_}) {
    if (const Json& saved = member(member(*state, "tensors"), name); !saved.is_null())
      return decode_value(saved, tensors_).toTensor();
  }
  return {};
}

std::filesystem::path Restoration::file_of(const std::string& part) const {
  return checkpoint_ / (part + ".safetensors");
}

// They leave out what the module's file cannot hold.
LoadOptions Restoration::load_options(const std::string& part, const RunTensors& run) const {
  LoadOptions options;
  for (const auto& entry : run.entries()) {
    if (entry->is_extra() && entry.key().starts_with(part + '/'))
      options.skip.push_back(entry.key().substr(part.size() + 1));
  }
  return options;
}

void Restoration::shape_buffers(const std::string& part, const RunTensors& run) {
  for (const TensorInfo& saved : TensorFile(file_of(part)).tensors()) {
    const auto* entry = run.entries().find(concat(part, '/', saved.name));
    if (entry == nullptr || !entry->is_buffer || entry->is_extra() ||
        entry->tensor.sizes() == at::IntArrayRef(saved.shape))
      continue;
    const at::Tensor& buffer = entry->tensor;
    const c10::InferenceMode alike(buffer.is_inference());
    undo_.add([buffer, before = buffer.variable_data()] { replace_data(buffer, before); });
    replace_data(buffer, at::empty(saved.shape, buffer.options().dtype(saved.dtype)));
  }
}

void Restoration::add_groups(const std::string& part, torch::optim::Optimizer& optimizer,
                             const RunTensors& run) {
  const Json& groups = member(member(state_, "groups"), part);
  for (size_t g = optimizer.param_groups().size(); g < groups.size(); ++g) {
    std::vector<at::Tensor> parameters;
    for (const Json& saved : groups[g]) {
      const auto name = saved.at(0).get<std::string>();
      const auto* entry = run.entries().find(name);
      if (entry == nullptr || entry->is_loose) {
        fail_on(checkpoint_, "group ", g, " of its ", part, " has ", quote(name),
                ", which is in no module here. Add that group before resume().");
      }
      const at::Tensor& parameter = parameters.emplace_back(entry->tensor);
      undo_.add(
          [parameter, before = parameter.requires_grad()] { parameter.requires_grad_(before); });
      parameter.requires_grad_(saved.at(1).get<bool>());
    }
    undo_.add([&optimizer, g] {
      while (optimizer.param_groups().size() > g) optimizer.param_groups().pop_back();
    });
    optimizer.add_param_group(torch::optim::OptimizerParamGroup(parameters));
  }
}

void Restoration::check_tensors(const RunTensors& run) const {
  for (const auto& entry : run.entries()) {
    const at::Tensor saved = saved_apart(entry.key());
    const at::Tensor& tensor = entry->tensor;
    if (saved.defined() && (saved.layout() != tensor.layout() ||
                            (!entry->is_buffer && saved.sizes() != tensor.sizes()))) {
      fail_on(checkpoint_, "its ", quote(entry.key()), " is a ", saved.toString(), saved.sizes(),
              ", but this run's is a ", tensor.toString(), tensor.sizes(),
              ". Build the model as it was saved.");
    }
    if (saved.defined() || !entry->is_extra()) continue;
    if (!entry->is_loose)
      fail_on(checkpoint_, "it has no sparse ", quote(entry.key()),
              ". Build the model as it was saved.");
    if (std::ranges::none_of(run_.values(),
                             [&](const auto& value) { return value.second.may_cover(tensor); })) {
      rank_zero_warn(concat("The checkpoint has no values for an optimised tensor of shape ",
                            tensor.sizes(), " that is in no module, so it stays as it is."));
    }
  }
}

void Restoration::read_values() {
  for (const auto& [name, tracked] : run_.values()) {
    if (!own().at("values").contains(name)) {
      rank_zero_warn("The checkpoint has no value " + quote(name) + ", so it stays as it is.");
      continue;
    }
    values_[name] = decode_value(own()["values"][name], tensors_);
    if (!tracked.is_plain()) ways_back_.push_back(tracked.way_back());
    try {
      tracked.require_type_of(values_[name]);
    } catch (const c10::Error&) {
      fail_on(checkpoint_, "its value ", quote(name), " has another type than the tracked one.");
    }
  }
}

void Restoration::check_and_set_parts() {
  read_values();
  const RunTensors run(run_.parts());
  for (const auto& [name, part] : run_.parts()) {
    if (!state_.at("parts").contains(name))
      fail_on(checkpoint_, "it has no ", name,
              ". Give Checkpoints the parts that it was saved with.");
    if (part.optimizer != nullptr) add_groups(name, *part.optimizer, run);
    if (!part.module) continue;
    shape_buffers(name, run);
    LoadReport report;
    const ModuleTree tree(*part.module);
    for (const auto& pair : match_file(tree, file_of(name), load_options(name, run), report))
      require_unpooled(pair.first->tensor, pair.first->name);
  }
  check_tensors(run);
  for (const auto& [name, part] : run_.parts()) {
    if (part.module) continue;
    const Json& of_rank = member(own().at(RunState::kOwnParts), name);
    undo_.add(part.set_aside ? part.set_aside()
                             : [&part, before = part.get()] { part.set(before); });
    part.set(decode_value(of_rank.is_null() ? state_["parts"][name] : of_rank, tensors_));
  }
}

void Restoration::set_tensors_and_values() {
  const bool may_fail = !ways_back_.empty();
  for (auto& way_back : ways_back_) undo_.add(std::move(way_back));
  const RunTensors run(run_.parts());
  for (const auto& entry : run.entries()) {
    if (may_fail) undo_.add(back_up(entry->tensor));
  }
  for (const auto& [name, part] : run_.parts()) {
    if (part.module) load(*part.module, file_of(name), load_options(name, run));
  }
  for (const auto& entry : run.entries()) {
    if (const at::Tensor saved = saved_apart(entry.key()); saved.defined())
      overwrite(entry->tensor, saved);
  }
  Owners owners(run);
  for (const auto& [name, tracked] : run_.values())
    tracked.add_kept(&member(member(own(), "bindings"), name), owners);
  for (const auto& [name, saved] : values_) {
    try {
      run_.values().at(name).restore(saved, member(member(own(), "bindings"), name), owners,
                                     may_fail ? &undo_ : nullptr);
    } catch (const c10::Error& error) {
      fail_on(checkpoint_, "its value ", quote(name), " has another type than the tracked one. (",
              reason(error), ')');
    }
  }
  if (std::cmp_greater_equal(rank_, state_["ranks"].size())) return;
  undo_.add([before = random_state_value()] { set_random_state_value(before); });
  set_random_state_value(decode_value(own().at("random"), tensors_));
}

}  // namespace torchrig::detail
