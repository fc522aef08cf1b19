#pragma once

#include <iostream>

#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Prints the parts as one line on stdout, on rank zero only.
template <typename... Parts>
void rank_zero_print(const Parts&... parts) {
  if (is_rank_zero()) std::cout << detail::concat(parts..., '\n') << std::flush;
}

}  // namespace torchrig
#pragma GCC visibility pop
