#pragma once

#include <cstdint>

namespace torchrig {

enum class Reduce : uint8_t { Sum, Mean, Min, Max };

}  // namespace torchrig
