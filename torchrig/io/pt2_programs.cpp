#include "torchrig/io/pt2_programs.h"

#include <unordered_set>

#include "torchrig/io/formats.h"

namespace torchrig::detail {
namespace {

using Payloads = std::vector<Pt2Archive::Payload>;

ZipArchive open_pt2(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  if (sniff(*file) == Format::Zip) {
    if (ZipArchive zip(file); Pt2Archive::is_in(zip)) return zip;
  }
  fail_on(path,
          "not a file from torch.export.save. Load weights into a module with load(), and "
          "TorchScript with torch::jit::load().");
}

bool have_same_bytes(const StoredTensor& a, const StoredTensor& b) {
  if (a.dtype != b.dtype || a.sizes != b.sizes || !a.blob != !b.blob) return false;
  if (!a.blob) return true;
  return (a.blob->file == b.blob->file && a.blob->offset == b.blob->offset && a.start == b.start &&
          a.strides == b.strides) ||
         same_values(a, b);
}

Payloads state_of(const Pt2Archive& archive) {
  Payloads state = archive.payloads();
  std::erase_if(state, [](const auto& payload) { return !payload.is_state; });
  return state;
}

// The only prefix with which all of `part` is in `whole`, or nothing. Two may be a network and its
// target.
std::string prefix_in(const std::map<std::string, StoredTensor>& whole, const Payloads& part) {
  if (part.empty() || whole.contains(part[0].stored.name)) return {};
  const std::string ending = '.' + part[0].stored.name;
  std::vector<std::string> prefixes;
  for (const auto& entry : whole) {
    if (!entry.first.ends_with(ending)) continue;
    const std::string prefix = entry.first.substr(0, entry.first.size() - ending.size() + 1);
    const auto is_in_whole = [&](const Pt2Archive::Payload& payload) {
      const auto found = whole.find(prefix + payload.stored.name);
      return found != whole.end() && have_same_bytes(found->second, payload.stored);
    };
    if (std::ranges::all_of(part, is_in_whole)) prefixes.push_back(prefix);
  }
  return prefixes.size() == 1 ? prefixes[0] : "";
}

// Puts the program with the most weights first, since its order is the model's.
void find_prefixes(std::vector<NamedProgram>& programs) {
  if (programs.size() == 1) return;
  std::map<std::string, Payloads> states;
  for (const auto& [name, archive] : programs) {
    if (archive.is_native())
      fail_on(archive.path(), "native code is among several programs. Choose one, such as ",
              quote(name), ", with ExportedOptions::program.");
    states[name] = state_of(archive);
  }
  std::ranges::stable_sort(programs, std::greater(),
                           [&](const NamedProgram& each) { return states[each.name].size(); });
  std::map<std::string, StoredTensor> known;
  for (auto& [name, archive] : programs) {
    archive.set_prefix(prefix_in(known, states[name]));
    for (const auto& payload : states[name])
      known.emplace(archive.prefix() + payload.stored.name, payload.stored);
  }
}

}  // namespace

std::vector<NamedProgram> open_programs(const ZipArchive& zip, const std::string& chosen) {
  std::vector<NamedProgram> programs;
  const bool takes_all = chosen.empty() || zip.has(kExportManifest);
  for (const std::string& name : takes_all ? Pt2Archive::programs_in(zip) : std::vector{chosen})
    programs.push_back({name, Pt2Archive(zip, name)});
  find_prefixes(programs);
  return programs;
}

std::vector<NamedProgram> open_programs(const std::filesystem::path& path,
                                        const std::string& chosen) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) return open_programs(open_pt2(path), chosen);
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    const std::string stem = entry.path().stem();
    if (entry.path().extension() == ".pt2" && !stem.starts_with('.')) names.push_back(stem);
  }
  if (error) fail_on(path, "cannot list the folder: ", SystemCause{error}, '.');
  if (names.empty()) fail_on(path, "the folder has no .pt2 file.");
  std::ranges::sort(names);
  if (!chosen.empty() && !std::ranges::binary_search(names, chosen))
    fail_on(path, "its programs are ", escape(comma_list(names, 20)),
            ". Choose one with ExportedOptions::program.");
  std::vector<NamedProgram> programs;
  for (const std::string& name : chosen.empty() ? names : std::vector{chosen})
    programs.push_back({name, Pt2Archive(open_pt2(path / (name + ".pt2")))});
  find_prefixes(programs);
  return programs;
}

std::vector<size_t> PayloadUnion::add(const Payloads& payloads, const Pt2Archive& archive) {
  const auto place_in_file = [](const Pt2Archive::Payload& payload) {
    const StoredTensor& stored = payload.stored;
    return std::tuple(payload.record, stored.start, stored.dtype, stored.sizes, stored.strides);
  };
  // A new name that is tied to a known one must be tied to the copy that is kept.
  std::map<decltype(place_in_file(payloads[0])), size_t> known;
  for (const auto& payload : payloads) {
    const auto found = by_name_.find(payload.stored.name);
    if (found == by_name_.end()) continue;
    if (!have_same_bytes(all_[found->second].stored, payload.stored)) {
      fail_on(archive.path(), "its programs have different values for ", quote(payload.stored.name),
              ", so they are not one model. Load each alone, with ExportedOptions::program.");
    }
    known.emplace(place_in_file(payload), found->second);
  }
  std::vector<size_t> places;
  for (const auto& payload : payloads) {
    const auto [entry, is_new] = by_name_.emplace(payload.stored.name, all_.size());
    places.push_back(entry->second);
    if (!is_new) continue;
    Pt2Archive::Payload& added = all_.emplace_back(payload);
    added.record = concat(archive.path().filename().string(), ' ', payload.record);
    if (const auto tie = known.find(place_in_file(payload)); tie != known.end()) {
      added.record = all_[tie->second].record;
      added.stored = all_[tie->second].stored;
      added.stored.name = payload.stored.name;
    }
  }
  return places;
}

Contents contents_of(const std::vector<NamedProgram>& programs) {
  PayloadUnion merged;
  for (const auto& [name, archive] : programs) {
    if (archive.is_native()) {
      fail_on(archive.path(),
              "an AOTInductor package, whose weights are inside its native code. Use the .pt2 from "
              "torch.export.save that it was compiled from.");
    }
    Payloads payloads = archive.payloads();
    std::unordered_set<std::string> names;
    for (auto& payload : payloads) {
      payload.stored.incidental = !payload.is_state;
      if (!payload.is_state)
        payload.stored.name.insert(0,
                                   programs.size() == 1 ? "CONSTANTS." : "CONSTANTS." + name + '.');
      if (!names.insert(payload.stored.name).second)
        archive.damaged(quote(payload.stored.name) + " comes twice");
    }
    merged.add(payloads, archive);
  }
  Contents contents{.format = std::string(kPt2Format)};
  for (const auto& payload : merged.all()) {
    if (payload.stored.blob) {
      contents.tensors.push_back(payload.stored);
    } else {
      contents.unreadable.push_back(payload.obstacle());
    }
  }
  return contents;
}

}  // namespace torchrig::detail
