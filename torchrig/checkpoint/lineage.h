#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "torchrig/io/json.h"

// Note [Lines]
// A folder may hold the checkpoints of several runs. A run's line is what it has saved, and the
// lines of the checkpoints that it has resumed there, up to those. It prunes and ranks nothing
// else. Each manifest has its run's Lineage, so a line goes on across restarts.
namespace torchrig::detail {

/// A KeepBest that was in force somewhere in a line.
struct BestRule {
  std::string metric;
  bool higher_is_better = false;
  int keep = 1;
  /// The last checkpoint that was saved under it, or 0 if it is the run's own.
  int64_t until = 0;

  bool ranks_like(const BestRule& other) const {
    return metric == other.metric && higher_is_better == other.higher_is_better;
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BestRule, metric, higher_is_better, keep, until)

struct Lineage {
  /// Random, for each Checkpoints. Empty in a checkpoint from before there were lines.
  std::string run;
  /// For each earlier run of the line, the number of its last checkpoint that belongs to it.
  std::map<std::string, int64_t> ancestors = {};
  std::vector<BestRule> rules = {};

  /// Whether the checkpoint with this number, which `writer` saved, is in the line.
  bool has(int64_t number, const Lineage& writer) const;

  /// Adds the line of a checkpoint that is resumed.
  void continue_from(int64_t number, const Lineage& writer);
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lineage, run, ancestors, rules)

}  // namespace torchrig::detail
