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

/// Parses a whole file, in UTF-8 or, with a byte order mark, UTF-16.
Json read_json(const InputFile& file);

/// Writes the file atomically.
void write_json(const Json& json, const std::filesystem::path& path);

/// The JSON text of a value. Throws Error if a string in it is not UTF-8.
std::string dump_json(const Json& json, int indent = -1);

}  // namespace torchrig::detail
