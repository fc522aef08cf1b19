#pragma once

#include "torchrig/core/base64.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

/// Whether the header Authorization has the token. A browser gives it as the password of Basic
/// authentication, and then adds it to requests that other sites cause, so that form only reads.
inline bool is_authorized(std::string_view header, const std::string& token, bool only_reads) {
  const size_t space = header.find(' ');
  if (space == std::string_view::npos) return false;
  const std::string scheme = lower_case(std::string(header.substr(0, space)));
  std::string given(header.substr(space + 1));
  if (scheme == "basic" && only_reads) {
    const std::string plain = from_base64(given).value_or("");
    given = plain.substr(plain.find(':') + 1);
  } else if (scheme != "bearer") {
    return false;
  }
  if (given.size() != token.size()) return false;
  // It takes as long however much of the token is right.
  volatile unsigned differences = 0;
  for (size_t i = 0; i < token.size(); ++i)
    differences = differences | (given[i] != token[i] ? 1U : 0U);
  return differences == 0;
}

}  // namespace torchrig::detail
