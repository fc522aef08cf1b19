#pragma once

#include <functional>
#include <set>

#include "torchrig/checkpoint/manifest.h"

// Which checkpoints of a line are worth keeping. See Note [Lines].
namespace torchrig::detail {

/// By their numbers.
using Manifests = std::map<int64_t, Manifest>;

/// Best first, and of equal ones the older. It leaves out those with no number for the metric.
std::vector<int64_t> ranking(const Manifests& line, const BestRule& rule);

/// The best by each rule, and the last with each part and each value. One that is damaged must not
/// push a whole one out, so `is_whole` is asked about each candidate.
std::set<int64_t> worth_keeping(const Manifests& line, const std::vector<BestRule>& rules,
                                const std::function<bool(int64_t)>& is_whole);

}  // namespace torchrig::detail
