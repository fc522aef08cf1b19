#include "torchrig/pool/pooled_variant.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/exported/exported.h"
#include "torchrig/io/checksum.h"
#include "torchrig/pool/comparison.h"
#include "torchrig/pool/local_weights.h"

namespace torchrig::detail {
namespace {

const ExportedImpl* exported_in(const ModuleTree& tree) {
  return dynamic_cast<const ExportedImpl*>(tree.nodes[0].module.native());
}

StatedWeights stated_weights_in(const ModuleTree& tree) {
  const ExportedImpl* exported = exported_in(tree);
  return exported != nullptr ? stated_weights_of(*exported) : StatedWeights();
}

// With a file, the block is made from that whenever it is loaded. Else it stays in host memory.
std::shared_ptr<PoolEntry> add_block(const PoolEntry& base, PackedVariant packed,
                                     const std::shared_ptr<const InputFile>& file,
                                     const std::string& name) {
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  Pool& pool = *base.pool;
  const auto module = std::make_shared<torch::nn::Module>();
  module->register_parameter(
      "block",
      file ? at::empty({packed.bytes}, at::dtype(at::kByte).device(at::kMeta)) : packed.read(),
      false);
  auto weights = file ? std::make_unique<Weights>(ModuleTree(module),
                                                  computed_tensor(name, at::kByte, {packed.bytes},
                                                                  file, std::move(packed.read)),
                                                  pool.options.device)
                      : std::make_unique<Weights>(ModuleTree(module), "", LoadOptions(), false,
                                                  pool.options.device, INT64_MAX, name);
  renew_allocations(*weights, pool);
  auto entry = std::make_shared<PoolEntry>();
  entry->pool = base.pool;
  entry->module = module;
  entry->model.name = name;
  entry->model.has_plan = true;
  entry->model.weights = std::move(weights);
  pool.residency.add(entry->model);
  return entry;
}

}  // namespace

PooledBase& PooledBase::of(PoolEntry& entry) {
  const std::scoped_lock lock(entry.becoming_base);
  if (!entry.as_base) entry.as_base = std::make_shared<PooledBase>(entry);
  return *entry.as_base;
}

PooledBase::PooledBase(PoolEntry& entry)
    : entry_(entry),
      facts_(entry.model.weights->tree(), stated_weights_in(entry.model.weights->tree())) {}

std::shared_ptr<const PooledBase::Digests> PooledBase::known_digests() const {
  const std::scoped_lock lock(entry_.pool->mutex);
  const PooledModel& model = entry_.model;
  return digests_ && digests_->generation == model.generation && !model.replacement ? digests_
                                                                                    : nullptr;
}

void PooledBase::with_values(const std::function<void(const Digests&)>& use) {
  call_in_pool(entry_, [&](LocalWeights* arriving) {
    std::optional<Pipeline> pipeline;
    if (arriving != nullptr) {
      arriving->stop_learning();
      pipeline.emplace(*entry_.model.weights, *arriving);
    }
    const at::NoGradGuard no_grad;
    PoolLock lock(entry_.pool->mutex);
    const uint64_t generation = entry_.model.generation;
    std::shared_ptr<const Digests> digests = digests_;
    lock.unlock();
    if (!digests || digests->generation != generation) {
      digests = std::make_shared<Digests>(generation, BaseDigests(facts_, arriving != nullptr));
      const std::scoped_lock storing(entry_.pool->mutex);
      digests_ = digests;
    }
    use(*digests);
  });
}

std::string NotedDigest::checksum_of(const VariantSource& source) {
  return source.file && !source.base_digest ? detail::checksum(*source.file, 0, source.file->size())
                                            : "";
}

PooledVariant::PooledVariant(PoolEntry& base, VariantSource source, const VariantOptions& options,
                             const std::optional<NotedDigest>& noted, const std::string& name,
                             const char* cure) {
  PooledBase& known = PooledBase::of(base);
  VariantMatch match = match_variant(source, known.facts(), options.prefix);
  const std::shared_ptr<const InputFile> file = source.file;
  digest.checksum = NotedDigest::checksum_of(source);
  std::optional<uint64_t> wanted = source.base_digest;
  if (!wanted && noted && noted->checksum == digest.checksum) wanted = noted->of_base;
  PackedVariant packed;
  const auto pack = [&](const PooledBase::Digests& digests) {
    const auto sums = digests.values.without(match.replaced(known.facts()));

    if (wanted && !options.follow_base) require_digest(*wanted, sums, source.path, cure);
    base_generation = digests.generation;
    digest.of_base = sums[0];
    packed = pack_variant(std::move(source), match, known.facts());
  };
  const auto digests = needs_base_values(source, match) ? nullptr : known.known_digests();
  digests ? pack(*digests) : known.with_values(pack);
  layout = std::move(packed.layout);
  methods = std::move(match.methods);
  block = add_block(base, std::move(packed), file, name);
}

void call_with_variants(PoolEntry& base, std::span<const VariantRows> groups,
                        const std::function<void(LocalWeights*, std::vector<HeldRows>&)>& body) {
  std::vector<PooledModel*> blocks;
  for (const auto& [variant, rows] : groups) {
    if (variant != nullptr && std::ranges::count(blocks, &variant->block->model) == 0)
      blocks.push_back(&variant->block->model);
  }
  const auto hold = [&](const VariantRows& group) {
    HeldRows held{group.rows};
    if (group.variant == nullptr) return held;
    const Region& region = *group.variant->block->model.weights->order()[0];
    held.layout = group.variant->layout;
    held.offset = region.offset;
    if (region.is_placed()) return held;
    held.own = region.host;
    if (held.own.defined()) return held;
    held.own = at::empty({region.bytes}, at::kByte);
    region.read(bytes_of(held.own));
    region.parts[0].stored.blob->file->require_unchanged();
    return held;
  };
  const auto run = [&](LocalWeights* arriving) {
    std::vector<HeldRows> held;
    if (!blocks.empty()) std::ranges::transform(groups, std::back_inserter(held), hold);
    body(arriving, held);
  };
  call_in_pool(base, std::cref(run), blocks);
}

VariantScope::VariantScope(const ModuleTree& base, std::vector<HeldRows>& groups, std::byte* arena,
                           at::Device device) {
  if (groups.empty()) return;
  std::vector<int64_t> rows;
  std::ranges::transform(groups, std::back_inserter(rows), &HeldRows::rows);
  Changes& changes = changes_.emplace(rows, /*rows_are_proved=*/exported_in(base) != nullptr);
  for (size_t i = 0; i < groups.size(); ++i) {
    HeldRows& group = groups[i];
    if (group.layout.empty()) continue;
    if (group.offset < 0) group.own = group.own.to(device);
    add_packed(changes, i, base, group.layout,
               group.offset < 0 ? group.own.data_ptr() : arena + group.offset, device);
  }
  adaptation_.emplace(changes);
}

}  // namespace torchrig::detail
