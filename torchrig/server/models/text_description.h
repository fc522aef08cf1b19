#pragma once

#include "torchrig/server/models/description.h"
#include "torchrig/server/scheduling/served_model.h"
#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {

/// From the description's keys for text, for a model with this main method. `skips_padding` says
/// that padding costs it little. Throws Error.
std::shared_ptr<const TextModel> describe_text(const Json& keys, const Tokenizer& tokenizer,
                                               const ServedMethod& method, bool skips_padding);

}  // namespace torchrig::detail
