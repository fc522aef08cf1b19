#include "torchrig/sharding/gather_buckets.h"

#include <ATen/ATen.h>

namespace torchrig::detail {
namespace {

// A small block takes no time to use, so the one behind it must be on its way too.
constexpr size_t kMostBucketsAhead = 3;

}  // namespace

std::vector<GatherBucketId> GatherBuckets::move_to(Phase phase, const GatherBucketId& id,
                                                   const FindModel& find_model) {
  std::vector<GatherBucketId> needed{id};
  if (const auto following = order_.visit(phase, id)) {
    int64_t bytes = 0;
    for (const GatherBucketId& next :
         following->first(std::min(following->size(), kMostBucketsAhead))) {
      const auto model = find_model(next.model);
      if (!model || bytes >= model->options.block_bytes / 4) break;
      bytes += model->bytes_of_block(next.block);
      if (std::ranges::count(needed, next) == 0) needed.push_back(next);
    }
  } else if (current_ && *current_ != id && kept_.contains(*current_)) {
    needed.push_back(*current_);  // Two blocks may be taking turns.
  }
  current_ = id;
  std::erase_if(kept_, [&](const auto& entry) {
    if (std::ranges::count(needed, entry.first) > 0) return false;
    comm_stream_.wait(entry.second.arrival);
    return true;
  });
  std::erase_if(needed, [&](const GatherBucketId& any) { return kept_.contains(any); });
  return needed;
}

void GatherBuckets::fetch(const GatherBucketId& id, const ShardedModel& model, bool is_wanted) {
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> shares;
  for (const size_t index : model.blocks[id.block]) {
    const ShardedWeight& weight = model.weights[index];
    const at::Tensor& own = shares.emplace_back(weight.share->memory());
    wholes.push_back(at::empty({weight.blank.numel()},
                               own.options().dtype(weight.dtype_in(static_cast<Form>(id.form)))));
    places.push_back(wholes.back().narrow(0, weight.share->begin(), own.numel()));
  }
  // Tensors of one dtype travel in one message.
  std::vector<at::Tensor> sent = wholes;
  std::ranges::stable_sort(sent, {}, &at::Tensor::scalar_type);
  const CommStream::Number arrival =
      comm_stream_.start(Call("the gathering of weights", sent), model.device,
                         [sent, places, shares](Transport& transport, Waiter& waiter) {
                           at::_foreach_copy_(places, shares);
                           transport.all_gather_shards(sent, {}, waiter);
                         });
  if (is_wanted) {
    kept_[id] = {std::move(wholes), arrival};
  } else {
    comm_stream_.wait(arrival);
  }
}

at::Tensor GatherBuckets::weight(size_t place_in_block) {
  const GatherBucket& bucket = kept_.at(current_.value_or(GatherBucketId()));
  comm_stream_.wait(bucket.arrival);
  return bucket.weights[place_in_block];
}

void GatherBuckets::end_phase() {
  order_.end();
  current_.reset();
}

void GatherBuckets::clear() {
  comm_stream_.wait_for_all();
  kept_.clear();
}

}  // namespace torchrig::detail
