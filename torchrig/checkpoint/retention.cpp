#include "torchrig/checkpoint/retention.h"

#include <cmath>
#include <ranges>

namespace torchrig::detail {

std::vector<int64_t> ranking(const Manifests& line, const BestRule& rule) {
  std::set<std::pair<double, int64_t>> ranked;
  for (const auto& [number, manifest] : line) {
    const auto found = manifest.metrics.find(rule.metric);
    if (found != manifest.metrics.end() && !std::isnan(found->second))
      ranked.emplace(rule.higher_is_better ? -found->second : found->second, number);
  }
  const auto numbers = ranked | std::views::values;
  return {numbers.begin(), numbers.end()};
}

std::set<int64_t> worth_keeping(const Manifests& line, const std::vector<BestRule>& rules,
                                const std::function<bool(int64_t)>& is_whole) {
  std::set<int64_t> kept;
  for (const BestRule& rule : rules) {
    // A later run's metric of that name may be of other data, so it displaces none of these.
    for (const int64_t last : {rule.until, INT64_MAX}) {
      int found = 0;
      for (const int64_t number : ranking(line, rule)) {
        if (found == rule.keep || number > last || !is_whole(number)) continue;
        kept.insert(number);
        ++found;
      }
    }
  }
  std::set<std::string> parts;
  std::set<std::string> values;
  for (const auto& [number, manifest] : line | std::views::reverse) {
    const auto names = manifest.kinds | std::views::keys;
    if ((std::ranges::includes(parts, names) && std::ranges::includes(values, manifest.values)) ||
        !is_whole(number))
      continue;
    kept.insert(number);
    parts.insert(names.begin(), names.end());
    values.insert(manifest.values.begin(), manifest.values.end());
  }
  return kept;
}

}  // namespace torchrig::detail
