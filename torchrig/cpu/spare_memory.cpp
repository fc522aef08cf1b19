#include "torchrig/cpu/spare_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/core/cgroups.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

// More than any machine has. Version 1 writes a number near 2^63 for no limit.
constexpr int64_t kNoLimit = int64_t{1} << 60;

// Where one version of cgroups keeps its figures.
struct CgroupFiles {
  std::vector<const char*> limits;
  const char* usage;
  std::string stat_prefix;
};

// The number that follows `key` at the start of a line, or without a key the file's first word.
std::optional<int64_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;)
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

int64_t spare_in(const fs::path& cgroup, const CgroupFiles& files) {
  int64_t limit = kNoLimit;
  for (const char* name : files.limits)
    limit = std::min(limit, read_number(cgroup / name).value_or(kNoLimit));
  if (limit == kNoLimit) return kNoLimit;
  int64_t spare = limit - read_number(cgroup / files.usage).value_or(0);
  for (const char* list : {"inactive_file", "active_file"})
    spare += read_number(cgroup / "memory.stat", files.stat_prefix + list).value_or(0);
  return spare;
}

}  // namespace

int64_t spare_memory(const fs::path& root) {
  int64_t spare =
      1024 * read_number(root / "proc/meminfo", "MemAvailable:").value_or(kNoLimit / 1024);
  const CgroupFiles version_1{{"memory.limit_in_bytes"}, "memory.usage_in_bytes", "total_"};
  const CgroupFiles version_2{{"memory.max", "memory.high"}, "memory.current", ""};
  for (const auto& [folder, is_version_1] : cgroups_of("memory", root))
    spare = std::min(spare, spare_in(folder, is_version_1 ? version_1 : version_2));
  return std::max<int64_t>(spare, 0);
}

}  // namespace torchrig::detail
