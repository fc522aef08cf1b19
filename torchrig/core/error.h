#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace torchrig {

/// What torchrig throws. The message names the cause and, where there is one, the cure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace torchrig
#pragma GCC visibility pop
