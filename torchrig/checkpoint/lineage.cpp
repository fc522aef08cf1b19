#include "torchrig/checkpoint/lineage.h"

#include <algorithm>

namespace torchrig::detail {

bool Lineage::has(int64_t number, const Lineage& writer) const {
  const auto ancestor = ancestors.find(writer.run);
  return writer.run == run || (ancestor != ancestors.end() && number <= ancestor->second);
}

void Lineage::continue_from(int64_t number, const Lineage& writer) {
  auto added = writer.ancestors;
  added[writer.run] = number;
  added.erase(run);
  for (const auto& [other, last] : added) ancestors[other] = std::max(ancestors[other], last);
  for (BestRule rule : writer.rules) {
    if (rule.until == 0) rule.until = number;
    const auto known = std::ranges::find_if(rules, [&](auto& own) { return own.ranks_like(rule); });
    if (known == rules.end()) {
      rules.push_back(std::move(rule));
    } else if (known->until != 0) {
      known->keep = std::max(known->keep, rule.keep);
      known->until = std::max(known->until, rule.until);
    }
  }
}

}  // namespace torchrig::detail
