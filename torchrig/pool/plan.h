#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torchrig {

/// The order in which a model uses its tensors, cut into the groups that are copied together.
struct LoadPlan {
  std::vector<std::vector<std::string>> groups;

  /// As versioned JSON.
  void save(const std::filesystem::path& path) const;
  static LoadPlan load(const std::filesystem::path& path);

  bool operator==(const LoadPlan&) const = default;
};

namespace detail {

/// One tensor, in the order of use: the time to copy it, and the compute time from its first use
/// to that of the next.
struct StageCost {
  double transfer = 0;
  double compute = 0;
};

/// When compute ends, if groups start at the given stages, copies follow each other, each group
/// costs `overhead` more to copy, and a group's compute starts once all of it has arrived.
double finish_time(const std::vector<StageCost>& stages, const std::vector<size_t>& starts,
                   double overhead);

/// The group starts with the earliest finish_time(), to within a part in 10^9. Takes O(n) time for
/// each step of a bisection.
std::vector<size_t> best_group_starts(const std::vector<StageCost>& stages, double overhead);

}  // namespace detail
}  // namespace torchrig
#pragma GCC visibility pop
