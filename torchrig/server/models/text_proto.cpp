#include "torchrig/server/models/text_proto.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

class TextProtoParser {
 public:
  explicit TextProtoParser(std::string_view text) : rest_(text) {}

  // Up to `closer`, or with 0 to the end.
  std::vector<TextField> read_fields(char closer, int depth) {
    constexpr int kDeepest = 32;
    if (depth > kDeepest) fail("line ", line_, " nests past the limit of ", kDeepest, " levels.");
    std::vector<TextField> fields;
    while (closer != 0 ? !take(closer) : has_more()) {
      const std::string name =
          read_word(closer != 0 ? concat("a field's name or '", closer, '\'') : "a field's name");
      take(':');
      if (!take('[')) {
        fields.push_back(read_value(name, depth));
      } else {
        for (; !take(']'); take(',')) fields.push_back(read_value(name, depth));
      }
      if (!take(',')) take(';');
    }
    return fields;
  }

 private:
  TextField read_value(const std::string& name, int depth) {
    has_more();
    TextField field{name, line_};
    const char closer = take('{') ? '}' : take('<') ? '>' : '\0';
    if (closer != 0) {
      field.is_message = true;
      field.fields = read_fields(closer, depth + 1);
    } else if (sees_quote()) {
      while (sees_quote()) read_string(field.value);
    } else {
      field.value = read_word("a value for " + quote(name));
    }
    return field;
  }

  // Skips spaces and comments.
  bool has_more() {
    while (!rest_.empty() &&
           std::string_view(" \t\r\n\f\v#").find(rest_[0]) != std::string_view::npos) {
      if (rest_[0] == '\n' || (rest_[0] == '\r' && !rest_.starts_with("\r\n"))) ++line_;
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find_first_of("\r\n"), rest_.size())
                                          : 1);
    }
    return !rest_.empty();
  }

  bool take(char sign) {
    if (!has_more() || rest_[0] != sign) return false;
    rest_.remove_prefix(1);
    return true;
  }

  bool sees_quote() { return has_more() && (rest_[0] == '"' || rest_[0] == '\''); }

  std::string read_word(const std::string& expected) {
    has_more();
    const auto* const end = std::ranges::find_if_not(rest_, [](unsigned char c) {
      return c < 0x80 && (std::isalnum(c) != 0 || c == '_' || c == '-' || c == '+' || c == '.');
    });
    std::string word(rest_.begin(), end);
    if (word.empty()) {
      fail("line ", line_, " has ",
           rest_.empty()
               ? "the end of the file"
               : quote(rest_.substr(0, std::min<size_t>(20, rest_.find_first_of("\r\n")))),
           " where ", expected, " is expected.");
    }
    rest_.remove_prefix(word.size());
    return word;
  }

  void read_string(std::string& text) {
    const char closer = rest_[0];
    for (rest_.remove_prefix(1); !rest_.starts_with(closer);) {
      if (rest_.empty() || rest_[0] == '\n') fail("line ", line_, " has a text that does not end.");
      const char c = rest_[0];
      rest_.remove_prefix(1);
      text += c == '\\' && !rest_.empty() ? read_escape() : c;
    }
    rest_.remove_prefix(1);
  }

  char read_escape() {
    constexpr std::string_view kNames = "abfnrtv\\'\"?";
    if (const size_t known = kNames.find(rest_[0]); known != std::string_view::npos) {
      rest_.remove_prefix(1);
      return "\a\b\f\n\r\t\v\\'\"?"[known];
    }
    const bool is_hex = rest_[0] == 'x';
    const std::string_view digits = is_hex ? rest_.substr(1, 2) : rest_.substr(0, 3);
    uint8_t byte = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), byte, is_hex ? 16 : 8);
    if (error != std::errc())
      fail("line ", line_, " has an unknown escape. Write the character itself.");
    rest_.remove_prefix(end - rest_.begin());
    return static_cast<char>(byte);
  }

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace

void TextField::reject(const std::string& what) const {
  fail(quote(name), " in line ", line, ' ', what, '.');
}

const std::string& TextField::text() const {
  if (is_message) reject("must be a value, with no braces");
  return value;
}

int64_t TextField::integer() const {
  char* end = nullptr;
  errno = 0;
  const int64_t result = std::strtoll(text().c_str(), &end, 0);
  if (value.empty() || *end != 0 || errno != 0) reject("must be a whole number");
  return result;
}

double TextField::number() const {
  std::string_view digits = text();
  if (digits.ends_with('f') || digits.ends_with('F')) digits.remove_suffix(1);
  double result = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), result);
  if (error != std::errc() || end != digits.end()) reject("must be a number");
  return result;
}

bool TextField::flag() const {
  const bool is_true = text() == "true" || value == "True" || value == "t" || value == "1";
  if (!is_true && value != "false" && value != "False" && value != "f" && value != "0")
    reject("must be true or false");
  return is_true;
}

const std::vector<TextField>& TextField::message() const {
  if (!is_message) reject("must have its fields in braces");
  return fields;
}

TextField parse_text_proto(std::string_view text) {
  return {"", 1, true, {}, TextProtoParser(text).read_fields(0, 0)};
}

}  // namespace torchrig::detail
