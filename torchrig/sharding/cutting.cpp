#include "torchrig/sharding/cutting.h"

#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/comm/together.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/unset.h"
#include "torchrig/core/warnings.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/module/overlap.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/same_model.h"
#include "torchrig/sharding/blocks.h"
#include "torchrig/sharding/common_memory.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {
namespace {

using Slot = ModuleTree::Slot;

constexpr const char* kCutCall = "fully_shard";

void require_cuttable(const Slot& slot) {
  const at::Tensor& tensor = slot.tensor;
  require_changeable(tensor, slot.name);
  require_unsharded(tensor, slot.name, "Call fully_shard() once, on the whole model.");
  require_not_rank_local(tensor, "fully_shard()");
  if (replica_of(tensor) || Claim::team_of(tensor) != nullptr) {
    fail(quote(slot.name), " belongs to make_ddp() or a sharded optimizer. Call fully_shard() in ",
         "place of make_ddp(), and before making the optimizer.");
  }
  if (tensor.layout() != at::kStrided || tensor.is_complex() || tensor.is_quantized() ||
      tensor.is_nested() || tensor.is_inference()) {
    fail(quote(slot.name),
         " is sparse, complex, quantized or made in inference mode, so it cannot ",
         "be fully sharded. Use make_ddp(), or register it as a buffer.");
  }
}

std::string describe_options(const FullyShardOptions& o, at::Device device) {
  return concat("the FullyShardOptions {{", escape(c10::Join(", ", o.blocks)), "}, ", o.block_bytes,
                ", ", o.share_memory, ", ", device.type(), ", ", o.sync_batch_norm, ", ",
                o.broadcast_buffers, ", ", o.compress_gradients, '}');
}

// One call of cut_module().
class ModuleCutter {
 public:
  ModuleCutter(const ModuleView& module, ShardedModel& model, Construction& construction)
      : tree_(module), model_(model), all_(*model.holders->all()), construction_(construction) {
    std::unordered_map<size_t, size_t> weight_of_slot;
    for (const Slot* slot : tree_.handles()) {
      if (!tree_.slots[slot->first].is_parameter && !slot->is_parameter) {
        buffers_.push_back(slot);
        continue;
      }
      const auto [entry, is_new] = weight_of_slot.emplace(slot->first, firsts_.size());
      if (is_new) {
        firsts_.push_back(slot);
        handles_.emplace_back();
      }
      handles_[entry->second].push_back(slot->tensor);
    }
    // A buffer may come before the parameter that it is tied to.
    std::erase_if(buffers_, [&](const Slot* slot) {
      const auto weight = weight_of_slot.find(slot->first);
      if (weight != weight_of_slot.end()) handles_[weight->second].push_back(slot->tensor);
      return weight != weight_of_slot.end();
    });
  }

  void cut() {
    require_same_model(all_, tree_, kCutCall, describe_options(model_.options, model_.device));
    together(&all_, kCutCall, [&] { check(); });
    place_buffers();
    const std::string unset = unset_on_first_rank();
    const std::vector<at::Tensor> common = make_common();
    for (size_t i = 0; i < firsts_.size(); ++i) cut_weight(i, common[i], unset[i] == '1');
    close_storages_left();
    construction_.restore_rest();
    for (size_t block = 0; block < model_.blocks.size(); ++block) {
      for (size_t place = 0; place < model_.blocks[block].size(); ++place) {
        model_.weights[model_.blocks[block][place]].block = block;
        model_.weights[model_.blocks[block][place]].place_in_block = place;
      }
    }
    if (model_.options.sync_batch_norm)
      model_.batch_norm = std::make_shared<BatchNormInterceptor>(model_.holders->all(), tree_);
    release_cached_memory();
    together(&all_, kCutCall, [] {});  // No rank may read common memory before all have filled it.
  }

 private:
  void check() {
    if (model_.options.block_bytes < 1) fail("FullyShardOptions::block_bytes must be 1 or more.");
    static_cast<void>(all_.transport(model_.device));  // Or throws.
    for (const Slot* slot : firsts_) require_cuttable(*slot);
    std::vector<const Slot*> slots = firsts_;
    slots.insert(slots.end(), buffers_.begin(), buffers_.end());
    std::vector<at::Tensor> tensors;
    tensors.reserve(slots.size());
    for (const Slot* slot : slots) tensors.push_back(slot->tensor);
    for (const auto& set : overlap_sets(tensors)) {
      if (set.size() == 1 || std::ranges::min(set) >= firsts_.size()) continue;
      fail(quote(slots[set[0]]->name), " and ", quote(slots[set[1]]->name),
           " have memory in common, but are not the same tensor, so they cannot be fully sharded. "
           "Register one, and take the view in forward().");
    }
    model_.blocks = cut_into_blocks(tree_, firsts_, model_.options);
  }

  void place_buffers() {
    std::vector<at::Tensor> state;
    for (const Slot* slot : buffers_) {
      const at::Tensor& buffer = slot->tensor;
      construction_.restore(buffer);
      move_slot(tree_, *slot, model_.device);
      if (&tree_.slots[slot->first] != slot) continue;
      if (!buffer.has_storage() || !is_absent(buffer.storage())) state.push_back(buffer);
      if (model_.options.broadcast_buffers &&
          !(model_.options.sync_batch_norm && is_batch_norm(tree_.nodes[slot->node].module)))
        model_.broadcast_buffers.push_back(buffer);
    }
    broadcast_tensors(all_, kCutCall, state, 0);
  }

  // Rank 0 alone may have loaded a file.
  std::string unset_on_first_rank() const {
    std::string own;
    for (const Slot* slot : firsts_)
      own += lacks_values(slot->tensor) || slot->tensor.is_meta() ? '1' : '0';
    return all_.gather_text(kCutCall, own)[0];
  }

  // Each weight's place in common memory, or else undefined tensors.
  std::vector<at::Tensor> make_common() {
    Team& team = model_.holders->team();
    std::vector<at::Tensor> weights;
    weights.reserve(firsts_.size());
    for (const Slot* slot : firsts_) weights.push_back(slot->tensor);
    if (team.size() == 1 ||
        (model_.options.share_memory && team.transport(model_.device).is_within_host())) {
      CommonMemory memory = make_common_memory(team, weights, model_.device);
      model_.is_common = memory.problem.empty();
      if (model_.is_common) return std::move(memory.tensors);
      if (team.rank() == 0) {
        warn_once(
            "The weights do not fit into shared memory, so they are gathered, which is slower. " +
            memory.problem +
            " Make room, or turn FullyShardOptions::share_memory off to silence this.");
      }
    }
    return std::vector<at::Tensor>(weights.size());
  }

  at::Tensor share_of_first_rank(const at::Tensor& weight, const at::Tensor& layout, Range own) {
    if (at::Tensor share = construction_.release_share(weight); share.defined()) return share;
    const at::Device device = all_.serves(weight.device()) ? weight.device() : at::kCPU;
    UnsetAccess access(weight);
    access.mark_written(weight);
    at::Tensor whole = weight.variable_data();
    if (device != weight.device() || !weight.is_non_overlapping_and_dense())
      whole = at::empty_like(layout, weight.options().device(device)).copy_(whole);
    all_.broadcast(kCutCall, whole, 0, true);
    return flat_view(whole).slice(0, own.begin, own.end);
  }

  void cut_weight(size_t index, const at::Tensor& common, bool is_unset) {
    const std::vector<at::Tensor>& handles = handles_[index];
    const at::Tensor& weight = handles[0];
    const at::TensorOptions options = weight.options().device(model_.device);
    const Range own = model_.holders->own_range(weight.numel());
    const bool is_dense = weight.is_non_overlapping_and_dense();
    const at::Tensor layout = without_memory(
        weight.sizes(), is_dense ? weight.strides() : checked_strides(weight.sizes()), options);
    const at::Tensor values =
        common.defined() ? common.slice(0, own.begin, own.end) : at::empty({own.size()}, options);
    if (!is_unset) values.copy_(share_of_first_rank(weight, layout, own));
    // Where it can, the storage stays, so that views that the module has kept follow it.
    const bool keeps_storage = weight.device() == model_.device && fills_its_storage(weight);
    const at::Tensor blank = keeps_storage ? weight.variable_data() : layout;
    for (const at::Tensor& handle : handles) {
      handle.mutable_grad().reset();
      if (on_one_storage(handle, blank)) continue;
      left_.push_back(handle.storage().getWeakStorageImpl());
      replace_data(handle, blank);
    }
    auto share =
        Share::make(handles, {firsts_[index]->name, model_.holders, values, own.begin, common});
    if (is_unset) {
      share->lose_values(
          "has no values: it was built under SkipInit or on the meta device. load() it, or write "
          "to it within model.gather().");
    }
    model_.weights.push_back({handles, blank, share, GradientShare(handles, *share)});
  }

  // A view that the module has kept of such a storage would otherwise go stale.
  void close_storages_left() {
    std::unordered_set<const void*> in_use;
    for (const Slot* slot : buffers_) {
      if (slot->tensor.has_storage()) in_use.insert(slot->tensor.storage().unsafeGetStorageImpl());
    }
    for (const auto& weak : left_) {
      if (const c10::Storage storage(weak.lock());
          storage && !in_use.contains(storage.unsafeGetStorageImpl())) {
        make_absent(
            storage,
            "This is a view of a weight that fully_shard() has moved. Take the view in forward().");
      }
    }
  }

  ModuleTree tree_;
  ShardedModel& model_;
  Team& all_;
  Construction& construction_;
  std::vector<const Slot*> firsts_;
  std::vector<std::vector<at::Tensor>> handles_;
  std::vector<const Slot*> buffers_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> left_;
};

}  // namespace

void move_slot(const ModuleTree& tree, const Slot& slot, at::Device device) {
  const at::Tensor& tensor = slot.tensor;
  if (tensor.device() == device) return;
  const at::Tensor first = tree.slots[slot.first].tensor.detach();
  const at::TensorOptions options = first.options().device(device);
  if (!first.is_meta()) {
    replace_data(tensor, first.to(device));
  } else if (slot.key == "num_batches_tracked") {  // Files need not have it.
    replace_data(tensor, at::zeros(first.sizes(), options));
  } else {
    replace_data(tensor, without_memory(first.sizes(), first.strides(), options,
                                        quote(slot.name) + " has no values yet. load() it."));
  }
}

std::shared_ptr<ShardedModel> cut_module(const ModuleView& module,
                                         const std::shared_ptr<ShareHolders>& holders,
                                         const FullyShardOptions& options, at::Device device,
                                         Construction& construction) {
  const Unobserved plain;
  auto model = std::make_shared<ShardedModel>(holders, options, device);
  ModuleCutter(module, *model, construction).cut();
  model->attach();
  return model;
}

}  // namespace torchrig::detail
