#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace torchrig::detail {

class InputFile;
using Json = nlohmann::json;

/// Parses text from the file `source`, within the limit on nesting.
Json parse_json(std::string_view text, const std::filesystem::path& source);

/// UTF-8, UTF-16 or UTF-32 as UTF-8 without a byte order mark, up to the first fault or zero.
std::string decode_text(std::string_view bytes);

/// The same for a whole file. Throws Error, with the line, at a fault or zero.
std::string read_edited_text(const InputFile& file);

/// Parses a file that torchrig wrote, which is UTF-8.
Json read_json(const InputFile& file);

/// Parses a file that people write or edit, in any of those encodings.
Json read_edited_json(const InputFile& file);

/// Writes the file atomically.
void write_json(const Json& json, const std::filesystem::path& path);

/// The JSON text of a value. Throws Error if a string in it is not UTF-8.
std::string dump_json(const Json& json, int indent = -1);

}  // namespace torchrig::detail
