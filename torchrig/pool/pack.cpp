#include "torchrig/pool/pack.h"

#include <unordered_map>
#include <unordered_set>

#include "torchrig/core/tensors.h"
#include "torchrig/io/pack_format.h"
#include "torchrig/module/state_dict.h"

namespace torchrig {
namespace {

std::vector<std::vector<TensorInfo>> arrange(const std::vector<TensorInfo>& tensors,
                                             const LoadPlan& plan) {
  std::unordered_map<std::string, const TensorInfo*> by_name;
  for (const TensorInfo& tensor : tensors) by_name.emplace(tensor.name, &tensor);
  std::unordered_set<std::string> placed;
  std::vector<std::vector<TensorInfo>> groups;
  for (const auto& names : plan.groups) {
    auto& group = groups.emplace_back();
    for (const std::string& name : names) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) {
        detail::fail(
            "The plan names ", detail::quote(name),
            ", which these weights lack. Use a plan of the same ",
            "model, or call write_pack() on the module if its names differ from the file's.");
      }
      const TensorInfo& stored =
          found->second->tied_to.empty() ? *found->second : *by_name.at(found->second->tied_to);
      if (placed.insert(stored.name).second) group.push_back(stored);
    }
    if (group.empty()) groups.pop_back();
  }
  std::optional<std::string> layer;
  for (const TensorInfo& tensor : tensors) {
    if (placed.contains(tensor.name)) continue;
    const std::string own = tensor.name.substr(0, tensor.name.rfind('.') + 1);
    if (groups.empty() || (tensor.tied_to.empty() && std::exchange(layer, own) != own))
      groups.emplace_back();
    groups.back().push_back(tensor);
  }
  return groups;
}

}  // namespace

void write_pack(const ModuleView& module, const std::filesystem::path& path, const LoadPlan& plan) {
  const NamedTensors tensors = state_dict(module);
  const std::vector<size_t> first = detail::first_of_same(tensors.values());
  std::vector<TensorInfo> infos;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i].pair();
    detail::require_saveable(tensor, detail::quote(name));
    infos.push_back({name, tensor.scalar_type(), tensor.sizes().vec(),
                     first[i] == i ? "" : tensors[first[i]].key(), tensor.layout()});
  }
  detail::write_pack(
      arrange(infos, plan), [&](const std::string& name) { return tensors[name]; }, path);
}

void write_pack(const TensorFile& file, const std::filesystem::path& path, const LoadPlan& plan) {
  contents_of(file).require_whole(file.path());
  detail::write_pack(
      arrange(file.tensors(), plan), [&](const std::string& name) { return file.read(name); },
      path);
}

}  // namespace torchrig
