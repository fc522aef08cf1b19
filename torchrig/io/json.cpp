#include "torchrig/io/json.h"

#include <iomanip>

#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

bool nests_too_deeply(std::string_view text) {
  size_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxNesting) return true;
    } else if ((c == ']' || c == '}') && depth > 0) {
      --depth;
    }
  }
  return false;
}

// Outside ASCII, valid JSON has characters only in strings, where escapes can stand for them.
std::string escape_utf16(std::string_view text) {
  const size_t low = text[0] == '\xff' ? 0 : 1;
  std::string out;
  for (size_t i = 2; i + 1 < text.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(text[i + low]) +
                          (256U * static_cast<unsigned char>(text[i + 1 - low]));
    out += unit < 128 ? std::string(1, static_cast<char>(unit))
                      : concat("\\u", std::hex, std::setw(4), std::setfill('0'), unit);
  }
  return out;
}

}  // namespace

Json parse_json(std::string_view text, const std::filesystem::path& source) {
  if (nests_too_deeply(text))
    fail_on(source, "its JSON nests past the limit of ", kMaxNesting, '.');
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    fail_on(source, "its JSON is damaged: ", escape(std::string_view(error.what()).substr(0, 200)),
            ". Get a fresh copy of the file.");
  }
}

Json read_json(const InputFile& file) {
  if (file.size() > kMaxHeaderBytes) fail_on(file.path(), "its JSON is past the limit of 100 MB.");
  std::string text = file.read(0, file.size());
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = escape_utf16(text);
  return parse_json(text, file.path());
}

void write_json(const Json& json, const std::filesystem::path& path) {
  AtomicFile file(path);
  file.write(dump_json(json, 1) + '\n');
  file.commit();
}

std::string dump_json(const Json& json, int indent) {
  try {
    return json.dump(indent);
  } catch (const Json::type_error&) {
    fail("Names and text must be valid UTF-8, but this is not: ",
         quote(json.dump(-1, ' ', false, Json::error_handler_t::replace)));
  }
}

}  // namespace torchrig::detail
