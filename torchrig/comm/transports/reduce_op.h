#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace torchrig {

enum class Reduce : uint8_t { Sum, Mean, Min, Max };

}  // namespace torchrig
#pragma GCC visibility pop
