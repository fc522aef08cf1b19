#include "torchrig/pool/variant_slot.h"

#include <algorithm>

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

constexpr const char* kFollowTheBase = "set VariantOptions::follow_base";

void require_mixable(PoolEntry& base, const PooledVariant& variant) {
  const auto forward = std::ranges::find(variant.methods, "forward", &VariantMatch::Method::name);
  std::string why = variant.methods.empty()            ? ""
                    : forward != variant.methods.end() ? forward->why_alone
                                                       : variant.methods[0].why_alone;
  // LibTorch's attention takes the rows along its second dimension.
  const ModuleTree& tree = base.model.weights->tree();
  for (size_t i = 0; variant.methods.empty() && i < variant.layout.size(); ++i) {
    for (size_t node = tree.slots[variant.layout[i].weight.slot].node; why.empty();
         node = tree.nodes[node].parent) {
      if (has_word("MultiheadAttention TransformerEncoderLayer TransformerDecoderLayer",
                   tree.nodes[node].module.type_name()))
        why = quote(tree.nodes[node].name) + " does not have the rows first";
      if (node == 0) break;
    }
  }
  if (!why.empty())
    fail(quote(variant.block->model.name), " cannot be in a batch with other variants: ", why,
         ". Call it alone.");
}

}  // namespace

VariantSlot::VariantSlot(std::shared_ptr<PoolEntry> base, const std::filesystem::path& path,
                         VariantOptions options)
    : base_(std::move(base)),
      options_(std::move(options)),
      name_((path.has_filename() ? path : path.parent_path()).filename()) {
  if (is_inside_pool())
    fail("add_variant() reads the base, so it cannot be inside a pooled call or a training step.");
  if (!base_->model.pipelined)
    fail(quote(base_->model.name),
         " is not pipelined, so it may read its weights outside any operator, where a variant "
         "could not change them. Add each fine-tune as a model of its own.");
  replace(path);
}

void VariantSlot::replace(const Origin& origin) {
  const auto source = std::make_shared<Source>();
  if (const auto* path = std::get_if<std::filesystem::path>(&origin)) {
    source->path = anchored(*path);
    source->read = VariantSource::read(source->path);
    source->stamp = source->read.file ? source->read.file->stamp() : FileStamp();
  } else {
    std::unique_lock lock(mutex_);
    const std::optional<LoraConfig> config = source_->read.lora;
    lock.unlock();
    source->read = VariantSource::of(std::get<NamedTensors>(origin), config);
  }
  if (!is_inside_pool()) {
    const std::scoped_lock making(making_);
    return make_version(source, /*is_new=*/true);
  }
  PooledBase& base = PooledBase::of(*base_);
  const VariantMatch match = match_variant(source->read, base.facts(), options_.prefix);
  if (const auto digests = base.known_digests()) {
    const auto sums = digests->values.without(match.replaced(base.facts()));
    if (source->read.base_digest && !options_.follow_base)
      require_digest(*source->read.base_digest, sums, source->read.path, kFollowTheBase);
    source->digest = {sums[0], NotedDigest::checksum_of(source->read)};
  }
  const std::scoped_lock lock(mutex_);
  source_ = source;
}

void VariantSlot::make_version(const std::shared_ptr<Source>& source, bool is_new) {
  std::unique_lock lock(mutex_);
  const bool was_used = source == source_of_latest_;
  VariantSource read = source->read;
  lock.unlock();
  if (was_used && !source->path.empty()) read = VariantSource::read(source->path);
  const FileStamp stamp = read.file ? read.file->stamp() : FileStamp();
  VariantSource kept = source->path.empty() ? read : VariantSource{read.path, read.lora};
  const auto made = std::make_shared<const PooledVariant>(*base_, std::move(read), options_,
                                                          source->digest, name_, kFollowTheBase);
  const std::shared_ptr<const PooledVariant> before = latest();
  if (before) {
    const std::scoped_lock pool_lock(base_->pool->mutex);
    made->block->model.stats = before->block->model.stats;
    base_->pool->residency.set_pinned(made->block->model, before->block->model.pinned);
    base_->pool->residency.set_pinned(before->block->model, false);
  }
  lock.lock();
  source->read = std::move(kept);
  source->stamp = stamp;
  source->digest = made->digest;
  if (is_new) source_ = source;
  source_of_latest_ = source;
  latest_ = made;
  lock.unlock();
}

std::shared_ptr<const PooledVariant> VariantSlot::latest() const {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

bool VariantSlot::is_up_to_date() const {
  const std::scoped_lock lock(mutex_);
  return source_ == source_of_latest_;
}

bool VariantSlot::file_has_changed() const {
  const std::scoped_lock lock(mutex_);
  return source_->stamp && FileStamp::of(source_->read.path) != source_->stamp;
}

std::shared_ptr<const PooledVariant> VariantSlot::ready(const PooledVariant* stale) {
  // Inside a call, the caller's own use of the pool is what fails.
  if ((stale == nullptr && is_up_to_date()) || is_inside_pool()) return latest();
  const std::scoped_lock making(making_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Source> source = source_;
  if (source == source_of_latest_ && latest_.get() != stale) return latest_;
  lock.unlock();
  make_version(source, /*is_new=*/false);
  return latest();
}

void call_variants(PoolEntry& base, const std::vector<VariantSlot*>& rows,
                   const std::function<void(LocalWeights*)>& body) {
  constexpr int kMostTries = 100;
  std::map<VariantSlot*, std::shared_ptr<const PooledVariant>> versions;
  for (VariantSlot* slot : rows) {
    if (slot != nullptr && !versions.contains(slot)) versions[slot] = slot->ready();
  }
  for (int tries = 0; tries < kMostTries; ++tries) {
    std::vector<VariantRows> groups;
    for (VariantSlot* slot : rows) {
      const PooledVariant* variant = slot != nullptr ? versions[slot].get() : nullptr;
      if (groups.empty() || groups.back().variant != variant) groups.push_back({variant, 0});
      ++groups.back().rows;
    }
    for (const auto& entry : versions) {
      if (groups.size() > 1) require_mixable(base, *entry.second);
    }
    std::optional<uint64_t> generation;
    const auto is_stale = [&](const auto& entry) {
      return generation
                 ? entry.second->base_generation != *generation
                 : entry.first->file_has_changed() || entry.first->latest() != entry.second ||
                       !entry.first->is_up_to_date();
    };
    try {
      call_with_variants(base, groups, [&](LocalWeights* arriving, std::vector<HeldRows>& held) {
        generation = base.model.generation;
        if (std::ranges::any_of(versions, is_stale)) return;
        const VariantScope scope(base.model.weights->tree(), held, base.pool->arena.address(0),
                                 base.pool->options.device);
        body(arriving);
      });
      if (std::ranges::none_of(versions, is_stale)) return;
    } catch (const Error&) {
      if (generation || std::ranges::none_of(versions, is_stale)) throw;
    }
    for (auto& entry : versions) {
      if (is_stale(entry)) entry.second = entry.first->ready(entry.second.get());
    }
  }
  fail("The weights of ", quote(base.model.name), " or of its variant keep changing. Try again.");
}

}  // namespace torchrig::detail
