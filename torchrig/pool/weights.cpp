#include "torchrig/pool/weights.h"

#include <bit>
#include <numeric>

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/module/key_matching.h"
#include "torchrig/module/overlap.h"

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

// Hands out host memory for regions whose total is known. LibTorch rounds a pinned allocation up to
// a power of two, so those come in such sizes, and each is filled before a smaller one is made.
class HostMemory {
 public:
  HostMemory(int64_t total, bool pinned) : left_(total), pinned_(pinned) {}

  at::Tensor take(const Region& region) {
    const int64_t room = region.room();
    auto chunk = std::ranges::find_if(
        chunks_, [&](const Chunk& c) { return c.bytes.numel() - c.used >= room; });
    if (chunk == chunks_.end()) {
      const auto size = static_cast<int64_t>(
          pinned_ ? std::max(std::bit_ceil<uint64_t>(room), std::bit_floor<uint64_t>(left_))
                  : left_);
      chunk =
          chunks_.insert(chunk, {at::empty({size}, at::dtype(at::kByte).pinned_memory(pinned_))});
    }
    left_ -= room;
    return chunk->bytes.narrow(0, std::exchange(chunk->used, chunk->used + room), region.bytes);
  }

 private:
  struct Chunk {
    at::Tensor bytes;
    int64_t used = 0;
  };
  int64_t left_;
  bool pinned_;
  std::vector<Chunk> chunks_;
};

}  // namespace

Weights::Weights(ModuleTree tree, const std::filesystem::path& path, LoadOptions options,
                 bool keep_in_memory, at::Device device, int64_t capacity, const std::string& name)
    : tree_(std::move(tree)),
      path_(path.empty() ? path : std::filesystem::absolute(path)),
      options_(std::move(options)),
      absent_message_(concat("torchrig: the weights of ", quote(name),
                             " are not in memory: a ModelPool has them. Call the ",
                             "model through its handle. If it reads weights outside an operator, "
                             "or on a thread of its own, set ",
                             "ModelOptions::pipelined to false.")) {
  LoadReport report;
  const Match match = has_file() ? match_file(tree_, TensorFile(path_), options_, report) : Match();
  std::vector<bool> has_source(tree_.slots.size());
  for (const auto& entry : match) has_source[entry.first->first] = true;
  for (const auto& slot : tree_.slots) {
    const at::Tensor& tensor = slot.tensor;
    require_unpooled(tensor, slot.name);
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
      fail(quote(slots[0]->name), " needs ", bytes, " bytes, but the whole pool has ", capacity,
           ". Raise PoolOptions::capacity_bytes.");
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
    copy_to_host(device, [&](const Region& region, const at::Tensor& host) {
      if (has_file()) return region.read(bytes_of(host));
      for (const auto& part : region.parts) place_in(host, part.layout).copy_(values.at(part.name));
    });
  }
  for (const Region& region : regions_) {
    make_absent(region);
    set_pooled(region.storage, true);
  }
}

Weights::~Weights() {
  for (const Region& region : regions_) set_pooled(region.storage, false);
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
    region.parts.push_back(
        {slot->name, whole.as_strided(t.sizes(), t.strides(), t.storage_offset())});
  }
  region.group = region.position = order_.size();
  order_.push_back(&region);
  by_storage_.emplace(storage.unsafeGetStorageImpl(), &region);
  room_ += region.room();
}

void Weights::use_sources(const Match& match) {
  std::unordered_map<std::string, const StoredTensor*> by_name;
  for (const auto& [slot, stored] : match) by_name.emplace(slot->name, &stored);
  files_.clear();
  for (Region& region : regions_) {
    for (Region::Part& part : region.parts) {
      if (!by_name.contains(part.name)) fail_on(path_, "it no longer has ", quote(part.name), '.');
      part.stored = *by_name[part.name];
      region.verified = !part.stored.has_checksum;
      files_.emplace(part.stored.blob->file, nullptr);
    }
  }
}

void Weights::copy_to_host(at::Device device,
                           const std::function<void(const Region&, const at::Tensor&)>& fill) {
  const c10::InferenceMode plain(false);
  const at::NoGradGuard no_grad;
  const c10::DeviceGuard for_pinning(device);
  HostMemory memory(room_, !device.is_cpu());
  for (Region& region : regions_) {
    const at::Tensor host = memory.take(region);
    fill(region, host);
    region.host = host;
    region.verified = true;
    for (Region::Part& part : region.parts) part.stored = {};
  }
  path_.clear();
  files_.clear();
}

Region* Weights::find(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const auto found = by_storage_.find(tensor.storage().unsafeGetStorageImpl());
  return found != by_storage_.end() ? found->second : nullptr;
}

bool Weights::source_has_changed() const {
  return std::ranges::any_of(files_, [](const auto& entry) { return entry.first->has_changed(); });
}

void Weights::reopen() {
  LoadReport report;
  if (has_file()) use_sources(match_file(tree_, TensorFile(path_), options_, report));
}

std::byte* Weights::mapping_of(const Region& region) {
  const auto& file = region.parts[0].stored.blob->file;
  auto& mapping = files_.at(file);
  if (!mapping) mapping = file->map();
  return mapping->data();
}

void Weights::make_absent(const Region& region) const {
  detail::make_absent(region.storage, absent_message_);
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
