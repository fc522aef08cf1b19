#include "torchrig/checkpoint/manifest.h"

#include <charconv>
#include <iomanip>

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpointFormat = "torchrig.checkpoint";
constexpr std::string_view kNamePrefix = "checkpoint-";

Manifest manifest_from(const Json& json, const fs::path& path) {
  if (json.at("format") != kCheckpointFormat) fail_on(path, "not a checkpoint's manifest.");
  if (json.at("version").get<double>() > Manifest::kVersion) fail_as_newer(path, "checkpoint");
  Manifest manifest{.version = json["version"], .files = json.at("files").get<FileRecords>()};
  if (!manifest.files.contains(concat(kCommonStem, ".json"))) fail_on(path, "it lists no state.");
  for (const auto& file : manifest.files) {
    if (fs::path(file.first).filename() != file.first)
      fail_on(path, "it lists a file outside its folder.");
  }
  if (manifest.version == 1) return manifest;
  json.at("ranks").get_to(manifest.ranks);
  json.at("parts").get_to(manifest.kinds);
  for (const auto& [name, value] : json.at("metrics").items())
    manifest.metrics[name] = decode_number(value);
  manifest.values = json.value("values", manifest.values);
  manifest.line = json.value("line", manifest.line);
  return manifest;
}

}  // namespace

std::string stem_of_rank(int rank) {
  return concat("rank-", rank);
}

std::string checkpoint_name(int64_t number) {
  return concat(kNamePrefix, std::setw(6), std::setfill('0'), number);
}

std::map<int64_t, fs::path> numbered_folders(const fs::path& run) {
  std::map<int64_t, fs::path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(run, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kNamePrefix) || name.size() < kNamePrefix.size() + 6) continue;
    int64_t number = 0;
    const auto [end, problem] =
        std::from_chars(name.data() + kNamePrefix.size(), name.data() + name.size(), number);
    if (problem == std::errc() && *end == '\0' && number < INT64_MAX)
      found.emplace(number, entry.path());
  }
  if (error) fail_on(run, "cannot list the folder: ", SystemCause{error}, '.');
  return found;
}

bool holds_checkpoint(const fs::path& folder) {
  return fs::exists(folder / kManifestFile) || fs::exists(folder / concat(kCommonStem, ".json"));
}

FileRecord FileRecord::of(const fs::path& path) {
  const InputFile file(path);
  return {file.size(), checksum(file, 0, file.size())};
}

Manifest Manifest::read(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestFile;
  try {
    return manifest_from(read_json(InputFile(path)), path);
  } catch (const Json::exception&) {
    fail_on(path, "not a checkpoint's manifest.");
  }
}

void Manifest::write(const fs::path& checkpoint) const {
  Json json{{"format", kCheckpointFormat},
            {"version", version},
            {"files", files},
            {"ranks", ranks},
            {"parts", kinds},
            {"values", values},
            {"line", line},
            {"metrics", Json::object()}};
  for (const auto& [name, value] : metrics) json["metrics"][name] = encode_number(value);
  write_json(json, checkpoint / kManifestFile);
}

void Manifest::verify(const fs::path& checkpoint, Depth depth) const {
  for (const auto& [name, expected] : files) {
    const fs::path path = checkpoint / name;
    if (depth == Depth::kSizes ? InputFile(path).size() != expected.bytes
                               : FileRecord::of(path) != expected)
      fail_on(path, "its size or checksum is wrong.");
  }
}

}  // namespace torchrig::detail
