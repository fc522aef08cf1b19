#pragma once

#include <optional>

#include "torchrig/io/contents.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {

/// What a name like "model-00001-of-00002.safetensors" says.
struct ShardName {
  std::string whole;  ///< "model.safetensors"
  size_t count = 0;
};
std::optional<ShardName> parse_shard_name(const std::string& name);

/// A file that `index` names. Throws unless it is in or below that one's folder.
std::filesystem::path shard_path(const InputFile& index, const std::string& name);

/// Reads the shards that a `*.index.json` lists, each with `read_shard`.
Contents read_shards(const InputFile& index, const Json& json,
                     const std::function<Contents(const std::filesystem::path&)>& read_shard);

}  // namespace torchrig::detail
