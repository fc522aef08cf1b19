#include "torchrig/text/pattern.h"

#include <array>
#include <map>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "torchrig/text/parts.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

std::string pcre_message(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

PCRE2_SPTR pcre_text(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

// Writes Oniguruma's syntax as PCRE2's, where the two differ.
class Translation {
 public:
  explicit Translation(std::string_view source) : source_(source), rest_(source) {
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        add_escape();
      } else {
        depth_ > 0 ? add_in_class() : add_outside();
      }
    }
  }

  std::string result;

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    fail("its regular expression ", quote(source_), " has ", quote(what),
         ", which torchrig does not follow. Tokenize with the `tokenizers` package, and pass the "
         "ids.");
  }

  std::string_view take(size_t size) {
    const std::string_view start = rest_.substr(0, size);
    rest_.remove_prefix(start.size());
    return start;
  }

  std::string_view take_through(std::string_view end) {
    return take(std::min(rest_.find(end), rest_.size()) + end.size());
  }

  void add_escape() {
    static const std::map<std::string_view, std::string> classes{
        {"\\s", R"(\p{White_Space})"},
        {"\\S", R"(\P{White_Space})"},
        {"\\h", "0-9a-fA-F"},
        {"\\v", "\\x0b"},
        {"\\w", R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})"}};
    const std::string_view escape = take(2);
    if (const auto found = classes.find(escape); found != classes.end()) {
      result += depth_ > 0 ? found->second : '[' + found->second + ']';
    } else if (escape == "\\W" && depth_ == 0) {
      result += "[^" + classes.at("\\w") + ']';
    } else if (escape == "\\u") {
      result += concat("\\x{", take(4), '}');
    } else if (escape == "\\W" || escape == "\\H") {
      refuse(escape);
    } else if (rest_.starts_with('{') && (escape == "\\p" || escape == "\\P" || escape == "\\x")) {
      // PCRE2 would take a script to mean all that is used with it.
      const std::string_view name = take_through("}").substr(1);
      const bool is_script = escape != "\\x" && name.size() > 3;
      result += concat(escape, is_script ? "{sc:" : "{", name);
    } else {
      result += escape;
    }
  }

  void add_outside() {
    if (rest_.starts_with("(?m")) refuse("(?m");
    const std::string_view next = take(1);
    if (next == "}" && rest_.starts_with('+')) refuse("}+");
    result += next;
    if (next == "[") depth_ = 1;
  }

  // A class within a class adds its characters.
  void add_in_class() {
    for (const std::string_view start : {"&&", "[^", "[:"}) {
      if (rest_.starts_with(start)) refuse(start);
    }
    const char next = take(1)[0];
    depth_ += next == '[' ? 1 : next == ']' ? -1 : 0;
    if (next != '[' && (next != ']' || depth_ == 0)) result += next;
  }

  std::string_view source_;
  std::string_view rest_;
  int depth_ = 0;
};

}  // namespace

Pattern::Pattern(std::string_view source, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(pcre_text(source), source.size(), options | PCRE2_UTF, &error, &offset,
                            nullptr),
              pcre2_code_free);
  if (!code_)
    fail("PCRE2 cannot read its regular expression ", quote(source), ": ", pcre_message(error),
         ". Tokenize with the `tokenizers` package, and pass the ids.");
  // Where this fails, PCRE2 interprets it.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::regex(std::string_view source) {
  return {Translation(source).result, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Pattern Pattern::literal(std::string_view text) {
  return {text, PCRE2_LITERAL};
}

Pattern Pattern::read(const Json& part) {
  return part.contains("String") ? literal(part.at("String").get<std::string>())
                                 : regex(part.at("Regex").get<std::string>());
}

void Pattern::for_each_match(std::string_view text, MatchSink visit) const {
  // A visitor may match other patterns, so a match is read before it is called.
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  size_t last_end = SIZE_MAX;
  for (size_t at = 0; at <= text.size();) {
    const int result = pcre2_match(code_.get(), pcre_text(text), text.size(), at,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) return;
    if (result < 0)
      fail("The tokenizer's regular expression gives up on the text: ", pcre_message(result),
           ". Cut the text into parts.");
    const size_t start = pcre2_get_ovector_pointer(match.get())[0];
    const size_t end = pcre2_get_ovector_pointer(match.get())[1];
    if (end > start || end != last_end) visit(start, end);
    last_end = end;
    at = end > start ? end : end + (end < text.size() ? character_bytes(text[end]) : 1);
  }
}

std::string Pattern::replaced(std::string_view text, std::string_view replacement) const {
  std::string result;
  size_t copied = 0;
  if (text.empty()) return result;
  for_each_match(text, [&](size_t start, size_t end) {
    result += text.substr(copied, start - copied);
    result += replacement;
    copied = end;
    require_bounded_growth(text.size(), result.size());
  });
  return result += text.substr(copied);
}

}  // namespace torchrig::detail
