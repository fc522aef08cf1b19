#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/module/tree.h"
#include "torchrig/sharding/fully_shard.h"
#include "torchrig/sharding/share_holders.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig {
namespace {

constexpr const char* kGatherCall = "gather() of a fully sharded model";

at::Tensor bits_of(const at::Tensor& tensor) {
  if (detail::is_absent(tensor.storage())) return at::empty({0}, tensor.options().dtype(at::kByte));
  return detail::flat_view(detail::plain_values(tensor)).view(at::kByte);
}

}  // namespace

// Writes can come through any pointer, so the end compares values.
struct Gathered::State {
  struct Entry {
    std::shared_ptr<detail::Share> share;
    at::Tensor tensor;  // Keeps the storage alive.
    std::vector<at::Tensor> handles;
    at::Tensor whole = {};

    at::Tensor own_part() const { return whole.narrow(0, share->begin(), share->memory().numel()); }
    // One that had no values must have been written all over.
    bool has_changed() const {
      return (share->has_values() || !whole.isnan().any().item<bool>()) &&
             !bits_of(own_part()).equal(bits_of(share->memory()));
    }
  };
  struct Buffer {
    at::Tensor tensor;
    at::Tensor before = {};  // On rank 0.
  };

  std::shared_ptr<detail::Holders> holders;
  std::vector<Entry> entries;
  std::vector<Buffer> buffers;
  int exceptions = std::uncaught_exceptions();

  // torch::load() and set_data() give a parameter other memory, whose values count as written.
  void take_back_handles(bool keeps_values) const {
    for (const Entry& entry : entries) {
      for (const at::Tensor& handle : entry.handles) {
        if (detail::on_one_storage(handle, entry.tensor) ||
            handle.sizes() != entry.tensor.sizes() ||
            !handle.options().type_equal(entry.tensor.options()))
          continue;
        if (keeps_values) entry.tensor.copy_(handle);
        detail::replace_data(handle, entry.tensor);
      }
    }
  }

  void rest() const {
    for (const Entry& entry : entries) entry.share->rest();
  }

  detail::Team& all() const { return *detail::ShareHolders::of(*entries[0].share).all(); }

  void gather() {
    std::string names;
    for (const Entry& entry : entries) names += entry.share->name() + '\n';
    holders->require_same(kGatherCall, names,
                          "The ranks are gathering different modules. Pass the same.");
    holders->together(kGatherCall, [&] {
      for (const Entry& entry : entries) {
        entry.share->holders()->before_write();
        // These bits are NaN in any floating type. So a write differs, and what it missed shows.
        if (!entry.share->has_values()) entry.share->memory().view(at::kByte).fill_(0xff);
      }
    });
    for (Entry& entry : entries)
      entry.whole = entry.share->holders()->gather(kGatherCall, *entry.share);
    for (Buffer& buffer : buffers) {
      if (all().rank() == 0) buffer.before = bits_of(buffer.tensor).clone();
    }
    for (const Entry& entry : entries) entry.share->bind(entry.whole, true);
  }

  void keep_writes() const {
    const at::Tensor flags = at::zeros({std::ssize(entries) + std::ssize(buffers)}, at::kLong);
    const std::span changed(flags.data_ptr<int64_t>(), flags.numel());
    for (size_t i = 0; i < entries.size(); ++i) {
      all().broadcast(kGatherCall, entries[i].whole, 0, true);
      changed[i] = entries[i].has_changed() ? 1 : 0;
    }
    for (size_t i = 0; all().rank() == 0 && i < buffers.size(); ++i)
      changed[entries.size() + i] = bits_of(buffers[i].tensor).equal(buffers[i].before) ? 0 : 1;
    all().all_reduce(kGatherCall, flags, Reduce::Max);
    std::vector<at::Tensor> written;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (changed[entries.size() + i] != 0) written.push_back(buffers[i].tensor);
    }
    detail::broadcast_tensors(all(), kGatherCall, written, 0);
    holders->together(kGatherCall, [&] {
      for (size_t i = 0; i < entries.size(); ++i) {
        if (changed[i] != 0) entries[i].share->values_to_write().copy_(entries[i].own_part());
      }
    });
  }
};

Gathered::Gathered(const ModuleView& module) : state_(std::make_unique<State>()) {
  const detail::Unobserved plain;
  const detail::ModuleTree tree(module);
  std::vector<at::Tensor> tensors;
  std::unordered_map<const detail::Share*, size_t> places;
  for (const auto* slot : tree.handles()) {
    const at::Tensor& tensor = slot->tensor;
    const auto share = detail::Share::of(tensor);
    if (share && !share->is_gathered()) {
      const auto [place, is_new] = places.emplace(share.get(), places.size());
      if (is_new) state_->entries.push_back({share, tensor.variable_data(), {}});
      state_->entries[place->second].handles.push_back(tensor);
      tensors.push_back(tensor);
    } else if (!share && !slot->is_parameter && tensor.layout() == at::kStrided &&
               !tensor.is_meta()) {
      state_->buffers.push_back({tensor});
    }
  }
  state_->holders = detail::holders_of(tensors);
  if (state_->holders) state_->gather();
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): never while another is passing.
Gathered::~Gathered() noexcept(false) {
  const detail::Unobserved plain;
  const bool keeps_writes = state_->holders && std::uncaught_exceptions() == state_->exceptions;
  {
    const detail::AtExit rest([&] { state_->rest(); });
    state_->take_back_handles(keeps_writes);
  }
  if (keeps_writes) state_->keep_writes();
}

}  // namespace torchrig
