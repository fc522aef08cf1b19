#include "torchrig/checkpoint/restoration.h"

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/core/frozen.h"
#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {

Restoration::Restoration(const Run& run, const std::filesystem::path& checkpoint, int rank,
                         Extent extent, Undo& undo)
    : run_(run),
      extent_(extent),
      undo_(undo),
      saved_(checkpoint, rank),
      parts_(choose_parts()),
      tensors_(parts_) {
  for (const auto& entry : tensors_.entries()) {
    if (!entry->is_buffer && is_kept_equal(entry->tensor)) saved_.drop_own(entry.key());
  }
  for (const auto& [name, part] : parts_) {
    if (part.optimizer != nullptr && !may_differ(*part.optimizer)) saved_.drop_own(name);
  }
}

Parts Restoration::choose_parts() {
  const auto& kinds = saved_.manifest().kinds;
  Parts chosen;
  for (const auto& [name, part] : run_.parts()) {
    if (extent_ == Extent::kWeights && !part.module) continue;
    if (const auto saved = kinds.find(name); saved != kinds.end()) {
      if (saved->second != part.kind) {
        fail_on(saved_.path(), "its part ", quote(name), " is of the kind ", quote(saved->second),
                ", but this run's is of the kind ", part.kind, ". Give that one another name.");
      }
      chosen.emplace(name, part);
      continue;
    }
    // Starting a renamed part afresh would lose its training.
    for (const auto& [other, kind] : kinds) {
      if (kind != part.kind || run_.parts().contains(other)) continue;
      fail_on(saved_.path(), "it has no ", name, ", but has ", quote(other),
              ", which this run lacks. If they are one, add() it under that name.");
    }
    if (!part.may_be_new && !(part.ema && extent_ == Extent::kWeights)) {
      fail_on(saved_.path(), "it has no ", name,
              ". Give Checkpoints the parts that it was saved with, and add() new ones by name.");
    }
    rank_zero_warn(concat("The checkpoint has no part ", quote(name), ", so it ",
                          part.ema ? "starts from the module's weights." : "stays as it is."));
    if (part.ema) new_emas_.push_back(*part.ema);
  }
  for (const auto& [name, kind] : kinds) {
    if (extent_ == Extent::kAll && !chosen.contains(name))
      rank_zero_warn(concat("The checkpoint has a part ", quote(name),
                            " that this run lacks. The last checkpoint with it will stay."));
  }
  return chosen;
}

void Restoration::shape_buffers(const std::string& part, const TensorFile& file) {
  for (const TensorInfo& saved : file.tensors()) {
    const auto* entry = tensors_.entries().find(concat(part, '/', saved.name));
    if (entry == nullptr || !entry->is_buffer || entry->is_extra() ||
        entry->tensor.sizes() == at::IntArrayRef(saved.shape))
      continue;
    const at::Tensor& buffer = entry->tensor;
    const c10::InferenceMode alike(buffer.is_inference());
    undo_.add(
        replace_data_undoably(buffer, at::empty(saved.shape, buffer.options().dtype(saved.dtype))));
  }
}

void Restoration::match_module(const std::string& part, const ModuleView& module) {
  const TensorFile file(saved_.module_file(part));
  shape_buffers(part, file);
  Load& load = loads_.emplace_back(Load{ModuleTree(module), {}});
  std::unordered_set<std::string> apart;
  for (const auto& slot : load.tree.slots) {
    require_unpooled(slot.tensor, slot.name);
    if (const auto share = Share::of(slot.tensor)) share->require_not_gathered();
    const at::Tensor saved = saved_.tensor_apart(concat(part, '/', slot.name));
    if (slot.tensor.layout() != at::kStrided || (saved.defined() && saved.is_meta()))
      apart.insert(slot.name);
  }
  LoadReport report;
  load.match = match_file(load.tree, file, {}, report, apart);
  // A run may have a frozen part, such as a teacher, if that has the values that were saved.
  std::erase_if(load.match, [](const auto& entry) {
    const at::Tensor& tensor = entry.first->tensor;
    if (!is_frozen(tensor)) return false;
    if (!std::ranges::equal(bytes_of(plain_cpu(tensor)), bytes_of(plain_cpu(entry.second.read()))))
      require_unfrozen(tensor);
    return true;
  });
}

void Restoration::add_groups(const std::string& part, torch::optim::Optimizer& optimizer) {
  const Json& groups = saved_.groups(part);
  for (size_t g = optimizer.param_groups().size(); g < groups.size(); ++g) {
    std::vector<at::Tensor> parameters;
    for (const Json& saved : groups[g]) {
      const auto name = saved.at(0).get<std::string>();
      const auto* entry = tensors_.entries().find(name);
      if (entry == nullptr || entry->is_loose) {
        fail_on(saved_.path(), "group ", g, " of its ", part, " has ", quote(name),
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

void Restoration::check_tensors() {
  for (const auto& entry : tensors_.entries()) {
    const at::Tensor saved = saved_.tensor_apart(entry.key());
    const at::Tensor& tensor = entry->tensor;
    if (saved.defined() && (saved.layout() != tensor.layout() ||
                            (!entry->is_buffer && saved.sizes() != tensor.sizes()))) {
      fail_on(saved_.path(), "its ", quote(entry.key()), " is a ", saved.toString(), saved.sizes(),
              ", but this run's is a ", tensor.toString(), tensor.sizes(),
              ". Build the model as it was saved.");
    }
    if (saved.defined() || !entry->is_extra() || !entry->is_persistent) continue;
    if (!entry->is_loose)
      fail_on(saved_.path(), "it has no sparse ", quote(entry.key()),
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
    const std::optional<c10::IValue> saved = saved_.value(name);
    if (!saved) {
      rank_zero_warn("The checkpoint has no value " + quote(name) + ", so it stays as it is.");
      continue;
    }
    values_[name] = *saved;
    if (!tracked.is_plain()) ways_back_.push_back(tracked.way_back());
    try {
      tracked.require_type_of(*saved);
    } catch (const c10::Error&) {
      fail_on(saved_.path(), "its value ", quote(name), " has another type than the tracked one.");
    }
  }
}

void Restoration::set_part(const std::string& name, const CheckpointPart& part) {
  undo_.add(part.set_aside ? part.set_aside() : [&part, before = part.get()] { part.set(before); });
  SavedShards& shards = saved_.shards();
  if (part.wrapper != nullptr) {
    load_state_in_shards(*part.wrapper, saved_.part(name),
                         std::bind_front(&SavedShards::read, &shards));
  } else {
    part.set(map_tensors(saved_.part(name), std::bind_front(&SavedShards::whole, &shards)));
  }
}

// Checkpoints from torchrig 0.3 have no decay, so a program that resumes one may have set its own.
void Restoration::restore_decay(const std::string& part, std::optional<double>& decay) {
  if (saved_.manifest().line.run.empty()) return;
  undo_.add([&decay, before = decay] { decay = before; });
  decay = saved_.decay(part);
}

void Restoration::check_and_set_parts() {
  if (extent_ == Extent::kAll) read_values();
  for (const auto& [name, part] : parts_) {
    if (part.optimizer != nullptr) add_groups(name, *part.optimizer);
    if (part.module) match_module(name, *part.module);
  }
  check_tensors();
  for (const auto& [name, part] : parts_) {
    if (!part.module) set_part(name, part);
    if (part.ema && extent_ == Extent::kAll) restore_decay(name, changed_decay(*part.ema));
  }
}

void Restoration::set_values(Undo* undo) {
  Owners owners(tensors_);
  for (const auto& [name, tracked] : run_.values())
    tracked.add_kept(&saved_.bindings(name), owners);
  for (const auto& [name, saved] : values_) {
    try {
      run_.values().at(name).restore(saved, saved_.bindings(name), owners, undo);
    } catch (const c10::Error& error) {
      fail_on(saved_.path(), "its value ", quote(name), " has another type than the tracked one. (",
              reason(error), ')');
    }
  }
  const c10::IValue generators = saved_.generators();
  if (generators.isNone()) return;
  undo_.add([before = random_state_value()] { set_random_state_value(before); });
  set_random_state_value(generators);
}

void Restoration::set_tensors_and_values() {
  const bool may_fail = !ways_back_.empty() || !new_emas_.empty();
  for (auto& way_back : ways_back_) undo_.add(std::move(way_back));
  if (may_fail) {
    const RunTensors all(run_.parts());
    for (const auto& entry : all.entries()) {
      if (!is_frozen(entry->tensor)) undo_.add(back_up(entry->tensor));
    }
  }
  for (const Load& load : loads_) read_into_module(load.tree, load.match);
  for (const auto& entry : tensors_.entries()) {
    if (const at::Tensor saved = saved_.tensor_apart(entry.key());
        saved.defined() && !is_frozen(entry->tensor))
      overwrite(entry->tensor, saved_.shards().whole(saved));
  }
  for (Ema& ema : new_emas_) ema.reset();
  if (extent_ == Extent::kAll) set_values(may_fail ? &undo_ : nullptr);
}

}  // namespace torchrig::detail
