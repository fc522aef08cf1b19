#include "torchrig/io/json.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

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

std::string bytes_of_json(const InputFile& file) {
  if (file.size() > kMaxHeaderBytes) fail_on(file.path(), "its JSON is past the limit of 100 MB.");
  return file.read(0, file.size());
}

struct Decoded {
  std::string text;
  bool is_whole;
};

Decoded decode(std::string_view bytes) {
  rapidjson::MemoryStream memory(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> in(memory);
  rapidjson::StringBuffer out;
  bool is_valid = true;
  while (is_valid && in.Peek() != 0)
    is_valid =
        rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(in, out);
  return {{out.GetString(), out.GetSize()}, is_valid && memory.Tell() == bytes.size()};
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  return decode(bytes).text;
}

std::string read_edited_text(const InputFile& file) {
  Decoded all = decode(file.read(0, file.size()));
  if (!all.is_whole) {
    fail_on(file.path(), "line ", std::ranges::count(all.text, '\n') + 1,
            " has a zero, or a character that is not Unicode. Save the file as UTF-8.");
  }
  return std::move(all.text);
}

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
  return parse_json(bytes_of_json(file), file.path());
}

Json read_edited_json(const InputFile& file) {
  return parse_json(decode_text(bytes_of_json(file)), file.path());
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
