#pragma once

#include "torchrig/io/json.h"

namespace torchrig::detail {

/// Whether an exported program, as the archive has it, carries one dimension of rows from the front
/// of each input to the front of each output, through operators that are known to keep them apart.
/// Shapes do not show whether a reshape scrambles them, so a trial must follow.
bool keeps_rows_apart(const Json& program);

}  // namespace torchrig::detail
