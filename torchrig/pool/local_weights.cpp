#include "torchrig/pool/local_weights.h"

#include "torchrig/pool/row_lookup.h"

namespace torchrig::detail {

void LocalWeights::note_write(Region& region) {
  const std::scoped_lock lock(pool_.mutex);
  region.is_dirty = true;
}

void LocalWeights::let_go(const std::vector<Region*>& regions) {
  const std::scoped_lock lock(pool_.mutex);
  for (Region* region : regions) {
    // Its place may be reused at the next operator, so nothing outside one may see it.
    if (--region->busy == 0 && pool_.streaming == &model_) pool_.placement.unbind(model_, *region);
  }
}

void LocalWeights::postpone(const Region& region) {
  const std::scoped_lock lock(pool_.mutex);
  pool_.transfers.postpone(region);
}

at::Tensor LocalWeights::look_up_early(Region& region, const at::Tensor& table,
                                       const at::Tensor& indices) {
  PoolLock lock(pool_.mutex);
  if (learns_ || !pool_.route.is_direct() || region.pending == 0 || !region.verified ||
      model_.error)
    return {};
  pool_.transfers.postpone(region);
  lock.unlock();
  return look_up_in_source(region, table, indices);
}

void LocalWeights::hold(const std::vector<Region*>& regions) {
  if (learns_) wait_on_host(pool_.route.after_compute());
  PoolLock lock(pool_.mutex);
  for (Region* region : regions) ++region->busy;
  if (!compute_.empty()) compute_.back() += seconds_between(computing_since_, now());
  if (pool_.streaming == &model_) {
    place_now(regions, lock);
    for (const Region* region : regions) ahead_ = std::max(ahead_, region->position + 1);
    place_ahead();
  }
  for (Region* region : regions) {
    if (region->pending > 0 || (model_.error && !region->bound)) {
      const Moment start = now();
      pool_.transfers.wait_for(model_, *region, lock);
      pool_.count(model_, &PoolStats::waits);
      pool_.count(model_, &PoolStats::wait_seconds, seconds_between(start, now()));
      pool_.timeline.add("wait", region->name(), start);
    }
    const bool is_first_use = region->last_use <= start_clock_;
    if (is_first_use || !region->bound) {
      pool_.route.compute_waits_for(region->arrival);
      pool_.placement.bind(*region);
      if (pool_.streaming == &model_ && std::ranges::find(used_, region) == used_.end())
        used_.push_back(region);
    }
    if (is_first_use && learns_) {
      first_uses_.push_back(region);
      compute_.push_back(0);
    }
    region->last_use = ++pool_.clock;
  }
  computing_since_ = now();
}

// Frees the region that was used longest ago and that no operator is using.
bool LocalWeights::free_used() {
  const auto found =
      std::ranges::find_if(used_, [](const Region* region) { return region->busy == 0; });
  if (found == used_.end()) return false;
  pool_.route.copies_wait_for(pool_.route.after_compute());
  pool_.placement.unplace(model_, **found);
  used_.erase(found);
  return true;
}

void LocalWeights::place_now(const std::vector<Region*>& regions, PoolLock& lock) {
  const auto place_missing = [&] {
    std::vector<Region*> missing;
    std::ranges::copy_if(regions, std::back_inserter(missing),
                         [](const Region* r) { return !r->is_placed(); });
    return missing.empty() || pool_.placement.place(model_, missing);
  };
  do {
    if (place_missing()) return;
  } while (free_used());

  // What was fetched ahead is in the way. Only what other threads' operators use must stay.
  for (const Region* region : model_.weights->order())
    pool_.transfers.wait_for(model_, *region, lock);
  pool_.route.copies_wait_for(pool_.route.after_compute());
  for (Region* region : model_.weights->order()) {
    if (region->is_placed() && region->busy <= std::ranges::count(regions, region))
      pool_.placement.unplace(model_, *region);
  }
  std::erase_if(used_, [](const Region* region) { return !region->is_placed(); });
  ahead_ = 0;
  if (place_missing()) return;
  int64_t needed = 0;
  for (const Region* region : regions) needed += region->room();
  fail_as(Error::Kind::Capacity, "One operator of ", quote(model_.name), " needs ", needed,
          " bytes of weights at once, from ", quote(regions[0]->name()), " on, but the pool has ",
          pool_.residency.room_for(model_),
          " that are not pinned. Raise PoolOptions::capacity_bytes, or unpin a model.");
}

void LocalWeights::place_ahead() {
  const std::vector<Region*>& order = model_.weights->order();
  for (; ahead_ < order.size() && !model_.error; ++ahead_) {
    if (order[ahead_]->is_placed() || order[ahead_]->last_use > start_clock_) continue;
    while (!pool_.placement.place(model_, {order[ahead_]})) {
      if (!free_used()) return;
    }
  }
}

void LocalWeights::plan() {
  if (!learns_ || first_uses_.empty()) return;
  compute_.back() += seconds_between(computing_since_, now());
  std::vector<StageCost> stages;
  stages.reserve(first_uses_.size());
  for (size_t i = 0; i < first_uses_.size(); ++i) {
    stages.push_back(
        {model_.costs.per_byte() * static_cast<double>(first_uses_[i]->bytes), compute_[i]});
  }
  model_.weights->arrange(first_uses_, best_group_starts(stages, model_.costs.overhead()));
  model_.has_plan = true;
}

}  // namespace torchrig::detail
