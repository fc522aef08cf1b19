// See Note [Equal weights].

#include "torchrig/pool/comparison.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <ATen/ops/empty.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// From the end, since a table may start with zeros. InputFile::is_cached() does not look there.
constexpr int64_t kSampledBytes = 256;

// The offset and the size of the sample in the region's file.
std::optional<std::pair<uint64_t, uint64_t>> sampled_range(const Region& region) {
  const StoredTensor& stored = region.parts[0].stored;
  if (region.host.defined() || !stored.blob->is_in_file()) return std::nullopt;
  const uint64_t size = std::min<uint64_t>(stored.extent(), kSampledBytes);
  return std::pair(region.file_offset() + stored.extent() - size, size);
}

std::optional<Sample> sample_of(const Region& region) try {
  std::string bytes;
  if (const auto range = sampled_range(region)) {
    bytes = region.parts[0].stored.blob->file->read(range->first, range->second);
  } else if (region.host.defined()) {
    const auto last = bytes_of(region.host).last(std::min(region.bytes, kSampledBytes));
    bytes.assign(reinterpret_cast<const char*>(last.data()), last.size());
  } else {
    return std::nullopt;
  }
  return Sample{region.bytes, std::hash<std::string>()(bytes)};
} catch (const Error&) {
  return std::nullopt;  // Loading it gives the reason.
}

bool has_equal_bytes(const Region& region, const at::Tensor& resident) try {
  constexpr int64_t kPiece = 1 << 20;
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  const bool is_piecewise = region.is_verbatim();
  at::Tensor own = region.host;
  if (!own.defined())
    own = at::empty({is_piecewise ? std::min(kPiece, region.bytes) : region.bytes}, at::kByte);
  if (!region.host.defined() && !is_piecewise) region.read(bytes_of(own));
  for (int64_t from = 0; from < region.bytes; from += kPiece) {
    const int64_t count = std::min(kPiece, region.bytes - from);
    const std::span<std::byte> piece = bytes_of(own).subspan(is_piecewise ? 0 : from, count);
    if (is_piecewise)
      region.parts[0].stored.blob->file->read_once(region.file_offset() + from, piece);
    const at::Tensor other = resident.narrow(0, from, count).cpu();
    if (std::memcmp(piece.data(), other.const_data_ptr(), count) != 0) return false;
  }
  if (!region.host.defined()) region.parts[0].stored.blob->file->require_unchanged();
  return true;
} catch (const Error&) {
  return false;  // Loading it gives the reason.
}

}  // namespace

void renew_allocations(Weights& weights, const PoolResources& pool) {
  // Workers cannot write to the arena. In this process, a write must be seen before it happens.
  const bool may_share = pool.hooks.is_shared || can_refuse_writes();
  for (const Region& region : weights.regions()) {
    if (const auto range = may_share ? sampled_range(region) : std::nullopt)
      region.parts[0].stored.blob->file->will_read(range->first, range->second);
  }
  for (Region& region : weights.regions()) {
    region.allocation = std::make_shared<Allocation>(
        may_share && !region.is_private ? sample_of(region) : std::nullopt);
    region.unequal.clear();
  }
}

Comparison::Comparison(Pool& pool, PooledModel& model) : pool_(pool), model_(model) {
  // A model that streams needs all the room that it was given.
  if (model.placed > 0 || pool.streaming != nullptr) return;
  for (Region* region : model.weights->order()) {
    if (auto allocations = pool.allocations.begin_reading(*region); !allocations.empty())
      pairs_.emplace_back(region, std::move(allocations));
  }
  // As a call, it keeps its files open, and others wait for it before they give up on room.
  if (is_needed()) pool.residency.begin_call(model);
}

Comparison::~Comparison() {
  for (const auto& entry : pairs_) {
    for (const auto& allocation : entry.second) pool_.allocations.end_reading(*allocation);
  }
  if (is_needed()) pool_.residency.end_call(model_);
}

void Comparison::run(PoolLock& lock) {
  // Another model's call may do its own copies, and may be held up for any time.
  constexpr std::chrono::duration<double> kLongestWait(2);
  std::chrono::duration<double> waited{};
  const auto is_equal = [&](Region& region, const std::shared_ptr<Allocation>& allocation) {
    const Moment start = now();
    while (allocation->is_arriving() && !debug_mode() && waited + (now() - start) < kLongestWait)
      pool_.changed.wait_for(lock, std::chrono::milliseconds(1));
    waited += now() - start;
    if (allocation == region.allocation || allocation->missing > 0) return false;
    const Event arrival = pool_.route.after_copies();
    lock.unlock();
    const AtExit relock([&] { lock.lock(); });
    wait_on_host(arrival);
    const bool equal = has_equal_bytes(region, pool_.arena.bytes(allocation->offset, region.bytes));
    pool_.timeline.add("compare", region.name(), start);
    const std::scoped_lock writing(allocation->writing);
    if (!equal) region.unequal.push_back(allocation);
    // What was written to is no longer what its other regions have in their sources.
    return equal && !allocation->is_written;
  };
  for (auto& [region, allocations] : pairs_) {
    std::erase_if(region->unequal, [](const auto& allocation) { return allocation.expired(); });
    for (const auto& allocation : allocations) {
      if (!is_equal(*region, allocation)) continue;
      region->allocation = allocation;
      break;
    }
  }
}

}  // namespace torchrig::detail
