#pragma once

#include "torchrig/pool/region.h"

namespace torchrig::detail {

/// What embedding(table, indices) gives, read from the source of the region that `table` is in, so
/// that the table itself need not have arrived. The region must be verified. Undefined if that
/// would not be quicker, if the rows need a conversion, or if the arguments are wrong.
at::Tensor look_up_in_source(const Region& region, const at::Tensor& table,
                             const at::Tensor& indices);

}  // namespace torchrig::detail
