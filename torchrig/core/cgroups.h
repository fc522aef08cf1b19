#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace torchrig::detail {

struct Cgroup {
  std::filesystem::path folder;
  bool is_version_1 = false;
};

/// The cgroups whose limits hold for this process, by a controller such as "cpu": its own and those
/// above them, of both versions. Some folders may not exist. Tests give another `root`.
std::vector<Cgroup> cgroups_of(std::string_view controller, const std::filesystem::path& root);

}  // namespace torchrig::detail
