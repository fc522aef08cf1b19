#include "torchrig/checkpoint/shards.h"

#include <ATen/ATen.h>

#include "torchrig/checkpoint/snapshot.h"
#include "torchrig/comm/transports/shards.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/file.h"
#include "torchrig/io/safetensors.h"

namespace torchrig::detail {

at::Tensor OwnShards::stand_in(const at::Tensor& like, const at::Tensor& shard) {
  at::Tensor made =
      at::empty_strided(like.sizes(), like.strides(), at::dtype(shard.dtype()).device(at::kMeta));
  shards_.emplace(made.unsafeGetTensorImpl(), std::pair(made, shard));
  return made;
}

Json OwnShards::encode(const at::Tensor& tensor, const std::string& path) {
  const auto found = shards_.find(tensor.unsafeGetTensorImpl());
  if (found == shards_.end()) return nullptr;
  const std::string name = "shard." + path;
  named_.insert(name, found->second.second);
  return {{"$shards", name},
          {"dtype", dtype_name(tensor.scalar_type())},
          {"shape", tensor.sizes().vec()},
          {"strides", tensor.strides().vec()},
          {"shard_size", shard_stride(tensor.numel(), ranks_)}};
}

at::Tensor SavedShards::stand_in(const Json& json) {
  const auto name = json.at("$shards").get<std::string>();
  const auto dtype = dtype_from_name(json.at("dtype").get<std::string>());
  if (!dtype) fail_on(checkpoint_, quote(name), " has an unknown dtype. Upgrade torchrig.");
  at::Tensor made = at::empty_strided(json.at("shape").get<std::vector<int64_t>>(),
                                      json.at("strides").get<std::vector<int64_t>>(),
                                      at::dtype(*dtype).device(at::kMeta));
  saved_.emplace(made.unsafeGetTensorImpl(),
                 Saved{made, name, std::max<int64_t>(1, json.at("shard_size"))});
  return made;
}

const NamedTensors& SavedShards::tensors_of(int rank) {
  if (!files_.contains(rank))
    files_.emplace(rank, load_tensors(path_of_set(checkpoint_, stem_of_rank(rank))));
  return files_.at(rank);
}

at::Tensor SavedShards::read(const at::Tensor& stand_in, int64_t begin, int64_t end) {
  const Saved& saved = saved_.at(stand_in.unsafeGetTensorImpl());
  at::Tensor values = at::empty({end - begin}, stand_in.scalar_type());
  for (int64_t at = begin; at < end;) {
    const auto rank = static_cast<int>(at / saved.shard_size);
    const int64_t offset = at % saved.shard_size;
    const int64_t count = std::min(end - at, saved.shard_size - offset);
    const at::Tensor* shard = tensors_of(rank).find(saved.name);
    if (shard == nullptr || shard->dim() != 1 || shard->numel() < offset + count)
      fail_on(checkpoint_, "rank ", rank, " saved no whole ", quote(saved.name), '.');
    values.narrow(0, at - begin, count).copy_(shard->narrow(0, offset, count));
    at += count;
  }
  return values;
}

at::Tensor SavedShards::whole(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_meta()) return tensor;
  return read(tensor, 0, tensor.numel()).as_strided(tensor.sizes(), tensor.strides());
}

}  // namespace torchrig::detail
