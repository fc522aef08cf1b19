#include "torchrig/io/shards.h"

#include <fnmatch.h>

#include <set>
#include <unordered_set>

namespace torchrig::detail {

// Judged by name alone: in a hub's cache, every file of a model's folder links to a place outside.
std::filesystem::path shard_path(const InputFile& index, const std::string& name) {
  const auto relative = std::filesystem::path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      name.find('\0') != std::string::npos) {
    fail_on(index.path(), "the shard ", quote(name),
            " lies outside the index's folder. Shards must be in or below it.");
  }
  return index.path().parent_path() / relative;
}

std::optional<ShardName> parse_shard_name(const std::string& name) {
  constexpr size_t kDigits = 5;
  const size_t of = name.rfind("-of-");
  if (of == std::string::npos || of <= kDigits) return std::nullopt;
  const size_t start = of - kDigits - 1;
  if (::fnmatch("-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].*", name.c_str() + start,
                0) != 0)
    return std::nullopt;
  const size_t count = name.find('.', of) - kDigits;
  return ShardName{.whole = name.substr(0, start) + name.substr(count + kDigits),
                   .count = std::stoul(name.substr(count, kDigits))};
}

Contents read_shards(const InputFile& index, const Json& json,
                     const std::function<Contents(const std::filesystem::path&)>& read_shard) {
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    fail_on(index.path(), "this JSON has no \"weight_map\", so it is no index of shards. ",
            "Give the weights' file, or their folder.");
  }
  std::map<std::filesystem::path, std::set<std::string>> wanted;
  for (const auto& [name, shard] : json["weight_map"].items()) {
    if (!shard.is_string()) fail_on(index.path(), "the shard of ", quote(name), " is not a name.");
    wanted[shard_path(index, shard.get<std::string>())].insert(name);
  }
  Contents all{.format = "sharded"};
  std::unordered_set<std::string> seen;
  for (auto& [path, names] : wanted) {
    Contents shard = read_shard(path);
    all.format = "sharded " + shard.format;
    all.metadata.merge(shard.metadata);
    for (const Unreadable& part : shard.unreadable) {
      names.erase(part.name);
      all.unreadable.push_back(part);
    }
    for (std::string& note : shard.notes) {
      if (all.notes.size() < 10) all.notes.push_back(std::move(note));
    }
    for (StoredTensor& tensor : shard.tensors) {
      const bool listed_here = names.erase(tensor.name) > 0;
      if (!listed_here && json["weight_map"].contains(tensor.name)) continue;
      if (seen.insert(tensor.name).second) all.tensors.push_back(std::move(tensor));
    }
    if (!names.empty()) {
      fail_on(path, quote(*names.begin()), " should be here, says the index, but is not. ",
              "Get the index and the shards from one version of the model.");
    }
  }
  return all;
}

}  // namespace torchrig::detail
