#include "torchrig/pool/weights.h"

#include <numeric>

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"
#include "torchrig/module/key_matching.h"
#include "torchrig/module/overlap.h"
#include "torchrig/pool/host_memory.h"
#include "torchrig/pool/script_state.h"

namespace torchrig::detail {
namespace {

using Slots = std::vector<const ModuleTree::Slot*>;

std::vector<at::Tensor> tensors_of(const Slots& slots) {
  std::vector<at::Tensor> tensors;
  for (const auto* slot : slots) tensors.push_back(slot->tensor);
  return tensors;
}

// Keeping a storage lets the views that the module has cached follow. That is safe only if these
// tensors are all that is in it.
bool can_adopt(const Slots& slots, at::Device device) {
  const at::Tensor& first = slots[0]->tensor;
  const auto alike = [&](const auto* slot) { return slot->tensor.dtype() == first.dtype(); };
  return first.device() == device && std::ranges::all_of(slots, alike) &&
         std::cmp_equal(count_distinct_elements(tensors_of(slots)) * first.element_size(),
                        first.storage().nbytes());
}

// Slots that will be views of one Region.
struct StorageSet {
  Slots slots;
  bool adopted;
};

// The slots that have values to load, in the sets that will each be one storage.
std::vector<StorageSet> storage_sets(const ModuleTree& tree, const std::vector<bool>& has_source,
                                     at::Device device) {
  std::vector<Slots> by_storage;
  std::unordered_map<const void*, size_t> index;
  for (const auto& slot : tree.slots) {
    const at::Tensor& first = tree.slots[slot.first].tensor;
    if (!has_source[slot.first] || first.numel() == 0) continue;
    const auto [entry, is_new] =
        index.emplace(first.storage().unsafeGetStorageImpl(), by_storage.size());
    if (is_new) by_storage.emplace_back();
    by_storage[entry->second].push_back(&slot);
  }
  std::vector<StorageSet> sets;
  for (Slots& slots : by_storage) {
    if (can_adopt(slots, device)) {
      sets.push_back({std::move(slots), true});
      continue;
    }
    std::map<size_t, Slots> by_tie;
    for (const auto* slot : slots) by_tie[slot->first].push_back(slot);
    for (auto& entry : by_tie) sets.push_back({std::move(entry.second), false});
  }
  return sets;
}

}  // namespace

Weights::Weights(ModuleTree tree, const std::filesystem::path& path, LoadOptions options,
                 bool keep_in_memory, at::Device device, int64_t capacity, const std::string& name)
    : tree_(std::move(tree)),
      path_(anchored(path)),
      options_(std::move(options)),
      device_(device),
      absent_message_(concat("torchrig: the weights of ", quote(name),
                             " are not in memory: a ModelPool has them. Call the ",
                             "model through its handle. If it reads weights outside an operator, "
                             "or on a thread of its own, set ",
                             "ModelOptions::pipelined to false.")) {
  require_registered_weights(tree_, name);
  LoadReport report;
  const Match match = has_file() ? match_file(tree_, TensorFile(path_), options_, report) : Match();
  std::vector<bool> has_source(tree_.slots.size());
  for (const auto& entry : match) has_source[entry.first->first] = true;
  for (const auto& slot : tree_.slots) {
    const at::Tensor& tensor = slot.tensor;
    require_unpooled(tensor, slot.name);
    require_unsharded(tensor, slot.name, "save() the module, and give the pool that file.");
    const bool has_values =
        !tensor.is_meta() && !(tensor.has_storage() && is_absent(tensor.storage()));
    if (!has_values && !has_source[slot.first] && slot.key != "num_batches_tracked") {
      fail(quote(slot.name),
           " has no values, and no file gives it any. Add the model with its file.");
    }
    has_source[slot.first] =
        (has_source[slot.first] || (!has_file() && has_values)) && tensor.layout() == at::kStrided;
  }
  const std::vector<StorageSet> sets = storage_sets(tree_, has_source, device);
  for (const auto& [slots, adopted] : sets) {
    const at::Tensor& first = slots[0]->tensor;
    const size_t bytes = adopted ? first.storage().nbytes() : first.nbytes();
    if (std::cmp_greater(bytes, capacity)) {
      fail_as(Error::Kind::Capacity, quote(slots[0]->name), " needs ", bytes,
              " bytes, but the whole pool has ", capacity, ". Raise PoolOptions::capacity_bytes.");
    }
  }

  // From here on the module changes. Its values live on in `values` until they are copied.
  std::unordered_map<std::string, at::Tensor> values;
  for (const auto& slot : tree_.slots) {
    if (!has_file()) values.emplace(slot.name, slot.tensor.detach());
    if ((!has_source[slot.first] || slot.tensor.numel() == 0) && slot.tensor.device() != device) {
      replace_data(slot.tensor, slot.tensor.is_meta() ? at::zeros_like(slot.tensor, device)
                                                      : slot.tensor.detach().to(device));
    }
  }
  for (const auto& [slots, adopted] : sets) {
    add_region(slots, adopted ? slots[0]->tensor.storage()
                              : rehome(tensors_of(slots), device, absent_message_));
  }
  if (has_file()) use_sources(match);
  if (!has_file() || keep_in_memory) {
    adopt({.hosts = host_copies([&](const Region& region, const at::Tensor& host) {
             if (has_file()) {
               region.read(bytes_of(host));
             } else {
               for (const auto& part : region.parts)
                 place_in(host, part.layout).copy_(values.at(part.name));
             }
             return true;
           })});
  }
  for (Region& region : regions_) {
    make_absent(region);
    owned_.emplace_back(region.storage, PooledStorage());
    owned_.emplace_back(region.storage, RegionRecord{&region, &has_copies});
  }
}

Weights::Weights(ModuleTree tree, const StoredTensor& source, at::Device device)
    : tree_(std::move(tree)),
      path_(source.blob->file->anchored_path()),
      device_(device),
      is_fixed_(true),
      absent_message_("torchrig: this tensor is not in memory.") {
  const ModuleTree::Slot& slot = tree_.slots.at(0);
  add_region({&slot}, rehome({slot.tensor}, device, absent_message_));
  use_sources({{&slot, source}});
}

Weights::~Weights() {
  const NoInterception hidden;
  for (const Region& region : regions_) {
    if (!region.host.defined() || region.has_left()) continue;
    try {
      make_present(region.storage, region.host.to(device_));
    } catch (const c10::Error& error) {
      warn(concat("The pool cannot give ", quote(region.name()),
                  " back to its module: ", reason(error)));
    }
  }
}

void Weights::add_region(const Slots& slots, const c10::Storage& storage) {
  Region& region = regions_.emplace_back(Region{storage, static_cast<int64_t>(storage.nbytes())});
  for (const auto* slot : slots) {
    const at::Tensor& t = slot->tensor;
    if (&tree_.slots[slot->first] != slot) {
      // A tie through a second storage on the same memory must follow the first.
      if (!t.storage().is_alias_of(storage))
        replace_data(t, tree_.slots[slot->first].tensor.detach());
      continue;
    }
    const at::Tensor whole =
        at::empty({region.bytes / t.element_size()}, at::dtype(t.dtype()).device(at::kMeta));
    region.parts.push_back({slot->name,
                            whole.as_strided(t.sizes(), t.strides(), t.storage_offset()), t,
                            slot->is_parameter});
  }
  region.index = region.group = region.position = order_.size();
  order_.push_back(&region);
  by_storage_.emplace(storage.unsafeGetStorageImpl(), &region);
  room_ += region.room();
}

void Weights::use_sources(const Match& match) {
  std::unordered_map<std::string, const StoredTensor*> by_name;
  for (const auto& [slot, stored] : match) by_name.emplace(slot->name, &stored);
  for (const Region& region : regions_) {
    for (const Region::Part& part : region.parts) {
      if (!by_name.contains(part.name) && !region.host.defined())
        fail_on(path_, "it no longer has ", quote(part.name), '.');
    }
  }
  files_.clear();
  for (Region& region : regions_) {
    if (region.host.defined()) continue;
    for (Region::Part& part : region.parts) {
      part.stored = *by_name[part.name];
      region.verified = !part.stored.has_checksum;
      files_.emplace(part.stored.blob->file, nullptr);
    }
  }
}

std::vector<at::Tensor> Weights::host_copies(
    const std::function<bool(const Region&, const at::Tensor&)>& fill) const {
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  const at::NoGradGuard no_grad;
  const c10::DeviceGuard for_pinning(device_);
  HostMemory memory(room_, !device_.is_cpu());
  std::vector<at::Tensor> hosts;
  for (const Region& region : regions_) {
    const at::Tensor host = memory.take(region);
    hosts.push_back(fill(region, host) ? host : at::Tensor());
  }
  return hosts;
}

Weights::Sources Weights::sources_in(const std::filesystem::path& path,
                                     const LoadOptions& options) const {
  LoadReport report;
  Sources sources{std::filesystem::absolute(path), options};
  sources.match = match_file(tree_, TensorFile(sources.path), options, report);
  std::unordered_set<std::string> given;
  for (const auto& entry : sources.match) given.insert(entry.first->name);
  for (const auto& slot : tree_.slots) {
    if (slot.is_persistent && find(slot.tensor) != nullptr &&
        !given.contains(tree_.slots[slot.first].name))
      fail_on(path, "it gives ", quote(slot.name), " no values. A replacement needs all weights.");
  }
  return sources;
}

Weights::Sources Weights::sources_in(const NamedTensors& tensors) const {
  const std::vector<at::Tensor> values = tensors.values();
  Offer offer{.origin = "The replacement", .tensors = {}, .same_values = [&](size_t a, size_t b) {
                return same_elements(values[a], values[b]) ||
                       at::equal(values[a], values[b].to(values[a]));
              }};
  for (const auto& item : tensors) {
    require_saveable(*item, quote(item.key()));
    offer.tensors.push_back({item.key(), item->scalar_type(), item->sizes().vec()});
  }
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const auto& pair : match_keys(tree_, offer, {}).pairs)
    by_name[pair.slot->name] = values[pair.source];
  return {.hosts = host_copies([&](const Region& region, const at::Tensor& host) {
            return std::ranges::all_of(region.parts, [&](const Region::Part& part) {
              const auto found = by_name.find(part.name);
              if (found != by_name.end())
                place_in(host, part.layout).copy_(found->second.reshape(part.layout.sizes()));
              return found != by_name.end();
            });
          })};
}

void Weights::adopt(Sources sources) {
  for (const auto& entry : sources.match) {
    if (Region* region = find(entry.first->tensor)) region->host = at::Tensor();
  }
  for (size_t i = 0; i < sources.hosts.size(); ++i) {
    Region& region = regions_[i];
    if (sources.hosts[i].defined()) {
      region.host = std::move(sources.hosts[i]);
    } else if (!region.host.defined()) {
      // Only BatchNorm's count of batches may be left out.
      region.host = at::zeros({region.bytes}, at::kByte);
    }
    region.verified = true;
    for (Region::Part& part : region.parts) part.stored = {};
  }
  path_ = std::move(sources.path);
  options_ = std::move(sources.options);
  use_sources(sources.match);
}

Region* Weights::find(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const auto found = by_storage_.find(tensor.storage().unsafeGetStorageImpl());
  return found != by_storage_.end() ? found->second : nullptr;
}

std::vector<Region*> Weights::among(std::span<const c10::IValue> values) const {
  std::vector<Region*> regions;
  const auto add = [&](Region* region) {
    if (region != nullptr && std::ranges::find(regions, region) == regions.end())
      regions.push_back(region);
  };
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      add(find(value.toTensor()));
    } else if (value.isList() && !value.isIntList()) {
      std::ranges::for_each(among(value.toListRef()), add);
    }
  }
  return regions;
}

bool Weights::source_has_changed() const {
  return std::ranges::any_of(files_, [](const auto& entry) { return entry.first->has_changed(); });
}

void Weights::reopen() {
  LoadReport report;
  if (is_fixed_) {
    for (const auto& entry : files_) entry.first->require_unchanged();
  } else if (has_file()) {
    use_sources(match_file(tree_, TensorFile(path_), options_, report));
  }
}

void Weights::rest() const {
  for (const auto& entry : files_) entry.first->rest();
}

void Weights::wake() const {
  for (const auto& entry : files_) entry.first->wake();
}

std::byte* Weights::mapping_of(const Region& region) {
  const auto& file = region.parts[0].stored.blob->file;
  auto& mapping = files_.at(file);
  if (!mapping) mapping = file->map();
  return mapping->data();
}

void Weights::make_absent(const Region& region) const {
  if (!region.has_left()) detail::make_absent(region.storage, absent_message_);
}

LoadPlan Weights::plan() const {
  LoadPlan plan;
  for (const Region* region : order_) {
    plan.groups.resize(region->group + 1);
    for (const Region::Part& part : region->parts) plan.groups.back().push_back(part.name);
  }
  return plan;
}

void Weights::follow(const LoadPlan& plan) {
  std::unordered_map<std::string, Region*> by_name;
  for (const auto& slot : tree_.slots) by_name.emplace(slot.name, find(slot.tensor));
  std::vector<Region*> order;
  std::vector<size_t> starts;
  for (const auto& names : plan.groups) {
    starts.push_back(order.size());
    for (const std::string& name : names) {
      if (by_name.contains(name) && by_name[name] != nullptr) order.push_back(by_name[name]);
    }
  }
  arrange(std::move(order), starts);
}

void Weights::arrange(std::vector<Region*> order, const std::vector<size_t>& starts) {
  // What the order leaves out comes last, as one group.
  const size_t listed = order.size();
  order.insert(order.end(), order_.begin(), order_.end());
  order_.clear();
  std::unordered_set<const Region*> seen;
  bool starts_group = false;
  for (size_t i = 0; i < order.size(); ++i) {
    starts_group = starts_group || i == listed || std::ranges::binary_search(starts, i);
    if (!seen.insert(order[i]).second) continue;
    order[i]->group = order_.empty() ? 0 : order_.back()->group + (starts_group ? 1 : 0);
    order[i]->position = order_.size();
    order_.push_back(order[i]);
    starts_group = false;
  }
}

}  // namespace torchrig::detail
