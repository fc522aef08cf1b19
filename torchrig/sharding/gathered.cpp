#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/module/tree.h"
#include "torchrig/sharding/fully_shard.h"
#include "torchrig/sharding/share_holders.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig {
namespace {

constexpr const char* kGatherCall = "gather() of a fully sharded model";

}  // namespace

// Writes can come through any pointer, so the end compares values.
struct Gathered::State {
  struct Entry {
    std::shared_ptr<detail::Share> share;
    at::Tensor tensor;  // Keeps the storage alive.
    at::Tensor whole = {};

    at::Tensor own_part() const { return whole.narrow(0, share->begin(), share->memory().numel()); }
  };

  std::shared_ptr<detail::Holders> holders;
  std::vector<Entry> entries;
  int exceptions = std::uncaught_exceptions();

  void rest() const {
    for (const Entry& entry : entries) entry.share->rest();
  }

  void gather() {
    std::string names;
    for (const Entry& entry : entries) names += entry.share->name() + '\n';
    const std::string of_first = holders->together(kGatherCall, [&] { return names; });
    holders->together(kGatherCall, [&] {
      if (names != of_first)
        detail::fail("The ranks are gathering different modules. Pass the same.");
      for (const Entry& entry : entries) {
        entry.share->holders()->before_write();
        const at::Tensor& memory = entry.share->memory();
        // Whatever is written then differs, and what is not written shows.
        if (!entry.share->has_values()) memory.fill_(memory.is_floating_point() ? NAN : 0);
      }
      return std::string();
    });
    for (Entry& entry : entries)
      entry.whole = entry.share->holders()->gather(kGatherCall, *entry.share);
    for (const Entry& entry : entries) entry.share->bind(entry.whole, true);
  }

  void keep_writes() const {
    detail::Team& all = *detail::ShareHolders::of(*entries[0].share).all();
    const at::Tensor flags = at::zeros({std::ssize(entries)}, at::kLong);
    const std::span changed(flags.data_ptr<int64_t>(), entries.size());
    for (size_t i = 0; i < entries.size(); ++i) {
      all.broadcast(kGatherCall, entries[i].whole, 0, true);
      const at::Tensor& before = entries[i].share->memory();
      changed[i] = entries[i].own_part().view(at::kByte).equal(before.view(at::kByte)) ? 0 : 1;
    }
    all.all_reduce(kGatherCall, flags, Reduce::Max);
    holders->together(kGatherCall, [&] {
      for (size_t i = 0; i < entries.size(); ++i) {
        if (changed[i] != 0) entries[i].share->values_to_write().copy_(entries[i].own_part());
      }
      return std::string();
    });
  }
};

Gathered::Gathered(const ModuleView& module) : state_(std::make_unique<State>()) {
  const detail::Unobserved plain;
  const detail::ModuleTree tree(module);
  std::vector<at::Tensor> tensors;
  for (const auto& slot : tree.slots) {
    auto share = detail::Share::unless_gathered(slot.tensor);
    if (!share || &tree.slots[slot.first] != &slot) continue;
    state_->entries.push_back({std::move(share), slot.tensor.variable_data()});
    tensors.push_back(slot.tensor);
  }
  state_->holders = detail::holders_of(tensors);
  if (state_->holders) state_->gather();
}

Gathered::~Gathered() noexcept(false) {
  const detail::Unobserved plain;
  state_->rest();
  if (state_->holders && std::uncaught_exceptions() == state_->exceptions) state_->keep_writes();
}

}  // namespace torchrig
