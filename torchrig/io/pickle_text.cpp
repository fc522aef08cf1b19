// The opcodes of protocols 0 and 1 whose operands are lines of text.
#include <bit>
#include <charconv>

#include <rapidjson/stringbuffer.h>

#include "torchrig/io/pickle.h"
#include "torchrig/io/pickle_opcodes.h"

namespace torchrig::detail {
namespace {

template <typename Number, typename... Base>
std::optional<Number> parse_whole(std::string_view text, Base... base) {
  Number number{};
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

// Python's "raw-unicode-escape": Latin-1, with \uXXXX and \UXXXXXXXX.
std::string unescape_unicode(std::string_view text) {
  rapidjson::StringBuffer out;
  while (!text.empty()) {
    const size_t digits = text.starts_with("\\u") ? 4 : text.starts_with("\\U") ? 8 : 0;
    const auto code = digits > 0 && text.size() >= 2 + digits
                          ? parse_whole<unsigned>(text.substr(2, digits), 16)
                          : std::nullopt;
    rapidjson::UTF8<>::Encode(
        out, std::min(code.value_or(static_cast<unsigned char>(text[0])), 0x10ffffU));
    text.remove_prefix(code ? 2 + digits : 1);
  }
  return {out.GetString(), out.GetSize()};
}

// Python 2's repr() of a string, within its quotes.
std::string unescape_bytes(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\\' || i + 1 == text.size()) {
      out += text[i];
    } else if (const char c = text[++i]; c == 'x' && i + 2 < text.size()) {
      out += static_cast<char>(parse_whole<unsigned>(text.substr(i + 1, 2), 16).value_or(0));
      i += 2;
    } else {
      const size_t named = std::string_view("nrt").find(c);
      out += named != std::string_view::npos ? "\n\r\t"[named] : c;
    }
  }
  return out;
}

}  // namespace

bool PickleReader::read_text_atom(uint8_t opcode) {
  using namespace opcode;
  using enum PickleValue::Kind;
  switch (opcode) {
    case kInt:
    case kLong: {
      std::string_view line = take_line();
      if (line.ends_with('L')) line.remove_suffix(1);
      const auto number = parse_whole<int64_t>(line);
      const bool is_bool = line == "00" || line == "01";
      push(number ? PickleValue{.kind = is_bool ? Bool : Int, .integer = *number}
                  : PickleValue{.kind = BigInt, .integer = 1, .text = line});
      break;
    }
    case kFloat: {
      const auto number = parse_whole<double>(take_line());
      if (!number) damaged("a number that is none");
      push({.kind = Float, .integer = std::bit_cast<int64_t>(*number)});
      break;
    }
    case kString: {
      const std::string_view line = take_line();
      if (line.size() < 2) damaged("a text without quotes");
      push({.kind = String,
            .text = names_.emplace_back(unescape_bytes(line.substr(1, line.size() - 2)))});
      break;
    }
    case kUnicode:
      push({.kind = String, .text = names_.emplace_back(unescape_unicode(take_line()))});
      break;
    case kPersId:
      push_printed_reference(take_line());
      break;
    case kPut:
      remember(parse_whole<uint64_t>(take_line()).value_or(UINT64_MAX));
      break;
    case kGet:
      recall(parse_whole<uint64_t>(take_line()).value_or(UINT64_MAX));
      break;
    default:
      return false;
  }
  return true;
}

// Protocol 0 prints the tuple: ('storage', <class 'torch.FloatStorage'>, '0', 'cpu', 12)
void PickleReader::push_printed_reference(std::string_view line) {
  using enum PickleValue::Kind;
  size_t count = 0;
  for (size_t from = 0; from < line.size() && count < 5; ++count) {
    const size_t end = std::min(line.find(',', from), line.size());
    std::string_view field = line.substr(from, end - from);
    from = end + 1;
    if (const size_t quote = field.find('\''); quote != std::string_view::npos) {
      const bool is_class = field.ends_with('>');
      field = field.substr(quote + 1, field.rfind('\'') - quote - 1);
      push({.kind = is_class ? Global : String, .text = field.substr(0, 400)});
    } else {
      field = field.substr(std::min<size_t>(field.size(), 1));
      push({.kind = Int,
            .integer =
                parse_whole<int64_t>(field.substr(0, field.find_first_of("L)"))).value_or(0)});
    }
  }
  push({.kind = Sequence, .is_tuple = true, .items = pop_many(count)});
  push({.kind = Persistent, .arguments = pop()});
}

}  // namespace torchrig::detail
