#include "torchrig/pool/transfers.h"

#include <ATen/Parallel.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/intercept.h"
#include "torchrig/pool/allocations.h"

namespace torchrig::detail {
namespace {

// Longer copies gain no speed, and keep an operator waiting for weights that it does not use.
constexpr int64_t kLongestTransfer = 8 << 20;

bool has_region(const std::vector<Region*>& regions, const Region& region) {
  return std::ranges::find(regions, &region) != regions.end();
}

}  // namespace

bool Transfers::extend_last(const PooledModel& model, Region& region) {
  if (queue_.empty() || queue_.back().model != &model) return false;
  Transfer& last = queue_.back();
  const Region& before = *last.regions.back();
  const int64_t bytes = region.offset + region.bytes - last.regions[0]->offset;
  if (last.from > 0 || bytes > kLongestTransfer || before.group != region.group ||
      before.offset + before.room() != region.offset) {
    return false;
  }
  const bool follows_in_source =
      region.host.defined()
          ? before.host.defined() && before.host.is_alias_of(region.host) &&
                before.host.storage_offset() + before.room() == region.host.storage_offset()
          : before.is_verbatim() && region.is_verbatim() &&
                before.parts[0].stored.blob->file == region.parts[0].stored.blob->file &&
                before.file_offset() + before.room() == region.file_offset();
  if (!follows_in_source) return false;
  last.regions.push_back(&region);
  last.bytes = bytes;
  return true;
}

void Transfers::add(PooledModel& model, const std::vector<Region*>& regions) {
  for (Region* region : regions) {
    if (extend_last(model, *region)) {
      ++region->pending;
      continue;
    }
    // A checksum, or a conversion, needs all of a region at once.
    const bool divisible = region->host.defined() || (region->is_verbatim() && region->verified);
    const int64_t step = divisible ? kLongestTransfer : region->bytes;
    const StoredTensor& stored = region->parts[0].stored;
    const bool from_memory = model.copies_on_demand &&
                             (region->host.defined() || !stored.blob->is_in_file() ||
                              stored.blob->file->is_cached(region->file_offset(), stored.extent()));
    for (int64_t from = 0; from < region->bytes; from += step) {
      queue_.push_back({&model, {region}, from, std::min(step, region->bytes - from), from_memory});
      ++region->pending;
      ++model.pending;
      if (from > 0) ++region->allocation->missing;
    }
  }
  if (debug_mode()) return;
  // With two, the disk has work while one waits for a core, or copies what it read unaligned.
  while (threads_.size() < (route_.is_direct() ? 2 : 1))
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  changed_.notify_all();
}

void Transfers::work(const std::stop_token& stop) {
  PoolLock lock(mutex_);
  Queue::iterator next;
  const auto has_work = [&] {
    next = std::ranges::find_if(
        queue_, [](const Transfer& t) { return !t.from_memory || !t.model->copies_on_demand; });
    return next != queue_.end() && !debug_mode() && (running_ == 0 || route_.is_direct());
  };
  while (changed_.wait(lock, stop, has_work)) run(next, lock);
}

void Transfers::postpone(const Region& region) {
  std::ranges::stable_partition(queue_,
                                [&](const Transfer& t) { return !has_region(t.regions, region); });
}

void Transfers::end_call(PooledModel& model) {
  model.copies_on_demand = false;
  if (model.pending > 0) changed_.notify_all();
}

void Transfers::wait_for(PooledModel& model, const Region& region, PoolLock& lock) {
  Queue wanted;
  for (auto next = queue_.begin();
       next != queue_.end() && std::cmp_less(wanted.size(), region.pending);) {
    if (const auto at = next++; has_region(at->regions, region))
      wanted.splice(wanted.end(), queue_, at);
  }
  queue_.splice(queue_.begin(), wanted);
  while (region.pending > 0 && !model.error) {
    // This thread has nothing else to do, so it takes what is next for the region.
    const bool may_run =
        route_.is_direct() || ((debug_mode() || threads_.empty()) && running_ == 0);
    const auto next = std::ranges::find_if(
        queue_, [&](const Transfer& t) { return has_region(t.regions, region); });
    if (may_run && next != queue_.end()) {
      run(next, lock);
    } else {
      changed_.notify_all();
      changed_.wait_for(lock, std::chrono::milliseconds(100));
    }
  }
  if (model.error) std::rethrow_exception(model.error);
}

void Transfers::run(Queue::iterator which, PoolLock& lock) {
  const Transfer transfer = std::move(*which);
  queue_.erase(which);
  PooledModel& model = *transfer.model;
  const bool measures = !model.has_plan;
  const bool in_parallel = transfer.from_memory && model.copies_on_demand;
  ++running_;
  lock.unlock();
  const Moment start = now();
  std::exception_ptr error;
  Event arrival;
  try {
    carry_out(transfer, in_parallel);
    arrival = route_.after_copies();
    if (measures) wait_on_host(arrival);
  } catch (...) {
    error = std::current_exception();
  }
  const double seconds = seconds_between(start, now());
  timeline_.add("copy", transfer.regions[0]->name(), start);
  lock.lock();
  // Plans take copies to follow each other, so those that overlap divide the time.
  const int overlapping = running_--;
  --model.pending;
  for (Region* region : transfer.regions) {
    --region->pending;
    region->arrival = arrival;
    if (!error) --region->allocation->missing;
    if (!error && !region->verified) region->verified = true;
  }
  if (error) {
    model.error = error;
    drop_queued(model);
  } else {
    stats_.bytes_loaded += transfer.bytes;
    model.stats.bytes_loaded += transfer.bytes;
    model.costs.add(static_cast<double>(transfer.bytes), seconds / overlapping);
  }
  changed_.notify_all();
}

void Transfers::carry_out(const Transfer& transfer, bool in_parallel) {
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  const Region& first = *transfer.regions[0];
  if (hooks_.before_transfer) hooks_.before_transfer(first.name());
  const at::Tensor to = arena_.bytes(first.offset + transfer.from, transfer.bytes);
  const auto in_pieces = [&](const std::function<void(int64_t begin, int64_t count)>& copy) {
    if (!in_parallel) return copy(0, transfer.bytes);
    at::parallel_for(0, transfer.bytes, 128 << 10,
                     [&](int64_t begin, int64_t end) { copy(begin, end - begin); });
  };
  if (first.host.defined()) {
    const at::Tensor from =
        first.host.as_strided({transfer.bytes}, {1}, first.host.storage_offset() + transfer.from);
    in_pieces([&](int64_t begin, int64_t count) {
      route_.copy(to.narrow(0, begin, count), from.narrow(0, begin, count));
    });
    return;
  }
  route_.fill(to, [&](std::span<std::byte> out) {
    if (!first.is_verbatim()) return first.read(out);
    in_pieces([&](int64_t begin, int64_t count) {
      first.parts[0].stored.blob->file->read_once(first.file_offset() + transfer.from + begin,
                                                  out.subspan(begin, count));
    });
    for (const Region* region : transfer.regions) {
      if (!region->verified)
        region->parts[0].stored.verify(out.subspan(region->offset - first.offset, region->bytes));
    }
  });
  for (const Region::Part& part : first.parts) part.stored.blob->file->require_unchanged();
}

void Transfers::drop_queued(PooledModel& model) {
  std::erase_if(queue_, [&](const Transfer& transfer) {
    if (transfer.model != &model) return false;
    for (Region* region : transfer.regions) --region->pending;
    --model.pending;
    return true;
  });
}

void Transfers::cancel(PooledModel& model, PoolLock& lock) {
  drop_queued(model);
  changed_.wait(lock, [&] { return model.pending == 0; });
}

}  // namespace torchrig::detail
