#pragma once

// Version 2's tensors of the datatype BYTES. All of these throw a StatusError for a fault.

#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {

using TextsByName = std::vector<std::pair<std::string, std::vector<std::string>>>;

/// From the start of a JSON array that is known to be well formed.
std::vector<std::string> texts_in_json(std::string_view json, const std::string& owner);
/// Each has four bytes of length before it.
std::vector<std::string> texts_in_binary(std::string_view bytes, size_t count,
                                         const std::string& owner);

std::shared_ptr<TextRequest> text_request_of(TextsByName inputs);

}  // namespace torchrig::detail
