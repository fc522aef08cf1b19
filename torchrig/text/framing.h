#pragma once

#include "torchrig/text/parts.h"
#include "torchrig/text/tokenizer.h"

namespace torchrig::detail {

/// Cuts the ids of a text or a pair to their room, and puts the special tokens around them.
class Framing {
 public:
  /// The post-processor, which may be null.
  void read(const Json& part);

  /// One text, or two.
  Encoding frame(std::vector<TokenIds> texts, const EncodeOptions& options) const;

  struct Slot {
    /// The place of a text, if this is none of the special tokens.
    std::optional<size_t> text;
    TokenIds ids = {};
    int64_t type_id = 0;
  };
  using Slots = std::vector<Slot>;

 private:
  Slots single_{{0}};
  Slots pair_{{0}, {1, {}, 1}};
};

/// Pads the rows as the options say, with `pad_id` unless they have one.
TokenBatch padded_batch(std::span<const Encoding> rows, const EncodeOptions& options,
                        int64_t pad_id);

}  // namespace torchrig::detail
