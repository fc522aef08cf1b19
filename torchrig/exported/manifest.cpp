#include "torchrig/exported/manifest.h"

#include <set>

#include "torchrig/io/pt2_programs.h"

namespace torchrig::detail {

std::optional<ExportManifest> ExportManifest::read(const Pt2Archive& archive) {
  constexpr int kVersion = 1;
  if (!archive.zip().has(kExportManifest)) return std::nullopt;
  const Json json = archive.read_json_record(kExportManifest);
  if (json.at("version").get<int64_t>() > kVersion) fail_as_newer(archive.path(), "program");
  ExportManifest manifest;
  json.at("in_eval").get_to(manifest.in_eval);
  for (const Json& entry : json.at("traces")) {
    Trace& trace = manifest.traces.emplace_back();
    entry.at("method").get_to(trace.method);
    entry.at("record").get_to(trace.record);
    entry.at("modes").get_to(trace.modes);
    entry.at("read_from_outside").get_to(trace.read_from_outside);
  }
  std::set<std::string> records;
  for (const Trace& trace : manifest.traces) {
    if (!records.insert(trace.record).second) archive.damaged("two traces have one record");
  }
  if (manifest.traces.empty()) archive.damaged("it has no method");
  return manifest;
}

}  // namespace torchrig::detail
