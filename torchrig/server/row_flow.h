#pragma once

#include "torchrig/io/json.h"

namespace torchrig::detail {

/// Whether an exported program, as the archive has it, is proved to make each row of its outputs
/// from the same row of its inputs alone, wherever that stands in a batch of whatever size.
bool keeps_rows_apart(const Json& program);

}  // namespace torchrig::detail
