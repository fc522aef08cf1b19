#include "torchrig/core/cgroups.h"

#include <fstream>

#include "torchrig/core/text.h"

namespace torchrig::detail {

std::vector<Cgroup> cgroups_of(std::string_view controller, const std::filesystem::path& root) {
  std::vector<Cgroup> cgroups;
  std::ifstream list(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(list, id, ':') &&
                                          std::getline(list, controllers, ':') &&
                                          std::getline(list, path);) {
    const bool is_version_1 = !controllers.empty();
    if (is_version_1 &&
        concat(',', controllers, ',').find(concat(',', controller, ',')) == std::string::npos)
      continue;
    // A container may have its own cgroup at the mount, under the name that its host has for it.
    std::filesystem::path folder = root / "sys/fs/cgroup" / (is_version_1 ? controller : "");
    cgroups.push_back({folder, is_version_1});
    for (const auto& name : std::filesystem::path(path).relative_path())
      cgroups.push_back({folder /= name, is_version_1});
  }
  return cgroups;
}

}  // namespace torchrig::detail
