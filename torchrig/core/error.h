#pragma once

#include <stdexcept>

namespace torchrig {

/// What torchrig throws. The message names the cause and, where there is one, the cure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace torchrig
