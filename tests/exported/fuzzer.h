#pragma once

#include <map>
#include <random>

#include "tests/support/support.h"
#include "torchrig/io/json.h"
#include "torchrig/io/zip_archive.h"

/// The file that stored/make.py wrote with this version of PyTorch.
inline std::filesystem::path stored_program(const std::string& version = "2.14") {
  return std::filesystem::path(STORED_PROGRAMS) / ("net-" + version + ".pt2");
}

/// Changes values in the JSON of a valid .pt2 at random, and loads it. Anything but success or an
/// Error is a fault.
class ProgramFuzzer {
 public:
  explicit ProgramFuzzer(uint64_t seed) : random_(seed) {
    const rig::detail::ZipArchive zip(std::make_shared<rig::detail::InputFile>(stored_program()));
    for (const std::string& name : zip.names()) {
      if (name.ends_with(".json")) {
        documents_[name] = Json::parse(zip.read(name));
      } else if (name != ".data/serialization_id") {
        others_[name] = zip.read(name);
      }
    }
  }

  std::filesystem::path input() const { return folder_ / "input.pt2"; }

  /// Whether the program still loaded.
  bool try_one(bool damage = true) {
    Json documents = documents_;
    for (size_t changes = damage ? 1 + (random_() % 3) : 0; changes > 0; --changes)
      mutate(documents);
    write(documents);
    const Warnings quiet;
    try {
      auto net = rig::load_exported(input(), {.load_weights = random_() % 2 == 0});
      net->recompute("");
      net->signature();
      rig::summary(net);
      for (const auto& item : rig::TensorFile(input()).read_all()) item->clone();
      return true;
    } catch (const rig::Error&) {
      return false;
    }
  }

 private:
  using Json = rig::detail::Json;

  static void collect(Json& json, std::vector<Json*>& all) {
    all.push_back(&json);
    if (!json.is_structured()) return;
    for (Json& item : json) collect(item, all);
  }

  void mutate(Json& documents) {
    static const Json odd = Json::parse(
        R"([null, -1, 0, 1, 7, 9223372036854775807, 1e300, true, "", ".", "(((", "s0", [], {}, [[]]])");
    std::vector<Json*> all;
    for (Json& document : documents) collect(document, all);
    Json& value = *all[random_() % all.size()];
    const uint64_t kind = random_() % 4;
    if (kind == 0) {
      value = Json(*all[random_() % all.size()]);
    } else if (kind == 1 && value.is_structured() && !value.empty()) {
      value.erase(std::next(value.begin(), static_cast<int64_t>(random_() % value.size())));
    } else if (kind < 3 && value.is_string()) {
      auto& text = value.get_ref<std::string&>();
      text.erase(random_() % (text.size() + 1), 1 + (random_() % 8));
    } else {
      value = odd[random_() % odd.size()];
    }
  }

  void write(const Json& documents) const {
    std::map<std::string, std::string> records = others_;
    for (const auto& [name, document] : documents.items()) records[name] = document.dump();
    rig::detail::AtomicFile file(input());
    rig::detail::write_zip(file, [&](const rig::detail::AddRecord& add) {
      for (const auto& [name, bytes] : records) add(name, std::as_bytes(std::span(bytes)));
    });
    file.commit();
  }

  TempFolder folder_;
  std::mt19937_64 random_;
  Json documents_;
  std::map<std::string, std::string> others_;
};
