#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <c10/util/FunctionRef.h>

#include "torchrig/io/json.h"

// NOLINTNEXTLINE(*-identifier-naming): PCRE2's.
struct pcre2_real_code_8;

namespace torchrig::detail {

using MatchSink = c10::function_ref<void(size_t start, size_t end)>;

/// A regular expression in Oniguruma's syntax, as a tokenizer.json has them. Any thread may use it.
class Pattern {
 public:
  /// Throws Error for one that PCRE2 would read in another way.
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);
  /// {"String": ...} or {"Regex": ...}
  static Pattern read(const Json& part);

  /// In their order, and none within another.
  void for_each_match(std::string_view text, MatchSink visit) const;
  std::string replaced(std::string_view text, std::string_view replacement) const;

 private:
  Pattern(std::string_view source, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace torchrig::detail
