#include "torchrig/checkpoint/checkpoint_info.h"

#include "torchrig/checkpoint/saved_checkpoint.h"
#include "torchrig/io/file.h"

namespace torchrig {

CheckpointInfo detail::describe_checkpoint(const std::filesystem::path& path, int64_t number) {
  CheckpointInfo info{.path = path, .number = number};
  try {
    const Manifest manifest = Manifest::read(path);
    info.version = manifest.version;
    info.metrics = manifest.metrics;
    for (const auto& file : manifest.files) info.bytes += static_cast<int64_t>(file.second.bytes);
    manifest.verify(path, Manifest::Depth::kSizes);
    const Manifest whole = manifest.version > 1 ? manifest : SavedCheckpoint(path, 0).manifest();
    info.ranks = whole.ranks;
    for (const auto& part : whole.kinds) info.parts.push_back(part.first);
  } catch (const std::exception& error) {
    info.problem = reason(error);
  }
  return info;
}

std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& folder) {
  std::vector<CheckpointInfo> all;
  for (const auto& [number, path] : detail::numbered_folders(detail::anchored(folder))) {
    if (detail::holds_checkpoint(path)) all.push_back(detail::describe_checkpoint(path, number));
  }
  return all;
}

}  // namespace torchrig
