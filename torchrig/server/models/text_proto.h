#pragma once

#include <string>
#include <vector>

namespace torchrig::detail {

/// A field in protobuf's text format, read without a schema: protobuf's own parser needs one, and a
/// second copy of that library beside LibTorch's. A list is the same field several times.
struct TextField {
  /// These throw Error, with the line, for a value of another kind.
  const std::string& text() const;
  int64_t integer() const;
  double number() const;
  bool flag() const;
  const std::vector<TextField>& message() const;

  /// Throws Error.
  [[noreturn]] void reject(const std::string& what) const;

  std::string name;
  int line = 0;
  bool is_message = false;
  std::string value = {};
  std::vector<TextField> fields = {};
};

/// The whole text, as one message. Throws Error, with the line.
TextField parse_text_proto(std::string_view text);

}  // namespace torchrig::detail
