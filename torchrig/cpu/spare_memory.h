#pragma once

#include <cstdint>
#include <filesystem>

namespace torchrig::detail {

/// The bytes that this process could still take: the least that the machine, its cgroup (version 1
/// or 2) or any cgroup above that has left. Cached files count as free. `root` holds proc and sys.
int64_t spare_memory(const std::filesystem::path& root = "/");

}  // namespace torchrig::detail
