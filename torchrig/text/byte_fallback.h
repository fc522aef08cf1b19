#pragma once

#include <algorithm>
#include <array>

#include "torchrig/text/parts.h"

namespace torchrig::detail {

/// Spells what a model has no token for by its bytes, if the model is made for that.
class ByteFallback {
 public:
  ByteFallback(const Json& model, const Vocabulary& vocabulary) {
    const bool is_on = value_or(model, "byte_fallback", false);
    for (size_t byte = 0; byte < ids_.size(); ++byte)
      ids_[byte] = is_on ? vocabulary.id_of(byte_token(byte)) : kNoToken;
  }

  /// Appends all of the ids, or none.
  bool spell(std::string_view text, TokenIds& ids) const {
    if (std::ranges::any_of(text, [&](unsigned char byte) { return ids_[byte] == kNoToken; }))
      return false;
    for (const unsigned char byte : text) ids.push_back(ids_[byte]);
    return true;
  }

 private:
  std::array<int32_t, 256> ids_{};
};

}  // namespace torchrig::detail
