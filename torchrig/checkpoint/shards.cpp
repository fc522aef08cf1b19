#include "torchrig/checkpoint/shards.h"

#include <ATen/ATen.h>

#include "torchrig/checkpoint/snapshot.h"
#include "torchrig/comm/transports/shards.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/file.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/sharding/share_holders.h"

namespace torchrig::detail {

constexpr const char* kShardPrefix = "shard.";

at::Tensor OwnShards::placeholder(const at::Tensor& like, const at::Tensor& shard) {
  at::Tensor made =
      at::empty_strided(like.sizes(), like.strides(), at::dtype(shard.dtype()).device(at::kMeta));
  const auto share = Share::of(like);
  const bool has_teams = share && ShareHolders::of(*share).across() != nullptr;
  shards_.emplace(
      made.unsafeGetTensorImpl(),
      Entry{made, shard, has_teams ? ShareHolders::of(*share).first_team() : std::vector<int>()});
  return made;
}

Json OwnShards::encode(const at::Tensor& tensor, const std::string& path) {
  const auto found = shards_.find(tensor.unsafeGetTensorImpl());
  if (found == shards_.end()) return nullptr;
  const std::string name = kShardPrefix + path;
  const std::vector<int>& owners = found->second.owners;
  if (owners.empty() || std::ranges::count(owners, rank_) > 0)
    named_.insert(name, found->second.shard);
  const int count = owners.empty() ? ranks_ : static_cast<int>(owners.size());
  Json json{{"$shards", name},
            {"dtype", dtype_name(tensor.scalar_type())},
            {"shape", tensor.sizes().vec()},
            {"strides", tensor.strides().vec()},
            {"shard_size", shard_stride(tensor.numel(), count)}};
  if (!owners.empty()) json["ranks"] = owners;
  return json;
}

at::Tensor SavedShards::placeholder(const Json& json) {
  const auto name = json.at("$shards").get<std::string>();
  const auto dtype = dtype_from_name(json.at("dtype").get<std::string>());
  if (!dtype) fail_on(checkpoint_, quote(name), " has an unknown dtype. Upgrade torchrig.");
  at::Tensor made = at::empty_strided(json.at("shape").get<std::vector<int64_t>>(),
                                      json.at("strides").get<std::vector<int64_t>>(),
                                      at::dtype(*dtype).device(at::kMeta));
  saved_.emplace(made.unsafeGetTensorImpl(),
                 Saved{made, name, std::max<int64_t>(1, json.at("shard_size")),
                       json.value("ranks", std::vector<int>())});
  return made;
}

const TensorFile& SavedShards::file_of(int rank) {
  if (!files_.contains(rank))
    files_.emplace(rank, TensorFile(path_of_set(checkpoint_, stem_of_rank(rank))).select());
  return files_.at(rank);
}

// A mapping of the whole file would count against a limit on memory, beside the old state and the
// new.
const NamedTensors& SavedShards::tensors_of(int rank) {
  const NamedTensors all = file_of(rank).read_all();
  const auto is_shard = [](const auto& item) { return item.key().starts_with(kShardPrefix); };
  if (std::ranges::none_of(all, is_shard)) return others_[rank] = all;
  NamedTensors others;
  std::unordered_map<const void*, at::Tensor> copies;
  for (const auto& item : all) {
    if (is_shard(item)) continue;
    at::Tensor& copy = copies[item->unsafeGetTensorImpl()];
    if (!copy.defined()) copy = item->clone();
    others.insert(item.key(), copy);
  }
  return others_[rank] = std::move(others);
}

at::Tensor SavedShards::read(const at::Tensor& placeholder, int64_t begin, int64_t end) {
  const Saved& saved = saved_.at(placeholder.unsafeGetTensorImpl());
  at::Tensor values = at::empty({end - begin}, placeholder.scalar_type());
  for (int64_t at = begin; at < end;) {
    const auto number = static_cast<int>(at / saved.shard_size);
    const int rank = saved.owners.empty() ? number : saved.owners.at(number);
    const int64_t offset = at % saved.shard_size;
    const int64_t count = std::min(end - at, saved.shard_size - offset);
    const at::Tensor shard = file_of(rank).read(saved.name);
    if (shard.dim() != 1 || shard.numel() < offset + count)
      fail_on(checkpoint_, "rank ", rank, " saved no whole ", quote(saved.name), '.');
    values.narrow(0, at - begin, count).copy_(shard.narrow(0, offset, count));
    at += count;
  }
  return values;
}

at::Tensor SavedShards::whole(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_meta()) return tensor;
  return read(tensor, 0, tensor.numel()).as_strided(tensor.sizes(), tensor.strides());
}

}  // namespace torchrig::detail
