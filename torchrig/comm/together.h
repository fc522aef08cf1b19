#pragma once

#include <functional>

#include "torchrig/comm/team.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

/// Runs `work` on each rank of a team, which may be null, and returns each rank's result. If it
/// throws on any, all throw.
inline std::vector<std::string> gather_results(Team* team, const char* what,
                                               const std::function<std::string()>& work) {
  if (team == nullptr) return {work()};
  std::string own;
  try {
    own = '+' + work();
  } catch (const std::exception& error) {
    own = concat('-', static_cast<char>(kind_of(error)), reason(error));
  }
  std::vector<std::string> results = team->gather_text(what, own);
  for (std::string& result : results) {
    if (result[0] == '-') throw Error(static_cast<Error::Kind>(result[1]), result.substr(2));
    result.erase(0, 1);
  }
  return results;
}

/// The same for work with no result.
inline void together(Team* team, const char* what, const std::function<void()>& work) {
  gather_results(team, what, [&] {
    work();
    return std::string();
  });
}

}  // namespace torchrig::detail
