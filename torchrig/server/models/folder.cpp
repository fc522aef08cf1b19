#include "torchrig/server/models/folder.h"

#include <set>

#include "torchrig/graph/operators.h"
#include "torchrig/variants/source.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::array kServedEndings{".pt2", ".pt"};

// Without the hidden ones, and none if it is no folder.
std::vector<std::string> entries_of(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (std::string name = entry->path().filename(); name[0] != '.')
      names.push_back(std::move(name));
  }
  return names;
}

bool looks_like_a_model(const fs::path& name) {
  return has_word(
      ".pt2 .pt .pth .ts .torchscript .jit .ptl .pte .onnx .safetensors .bin .ckpt .gguf "
      ".plan .engine .tflite .h5 .keras .savedmodel .graphdef .mar",
      lower_case(name.extension()));
}

bool is_version_number(const std::string& name) {
  return name.find_first_not_of("0123456789") == std::string::npos &&
         (name[0] != '0' || name == "0");
}

// STEM.pt2, or else STEM.pt.
std::optional<VersionFiles> file_at(const fs::path& stem, const std::string& version) {
  for (const char* ending : kServedEndings) {
    const fs::path path = stem.string() + ending;
    if (const FileStamp stamp = FileStamp::of(path)) return VersionFiles{version, path, stamp};
  }
  return std::nullopt;
}

// Tensors are a variant only with a description, which may be in the model's folder too.
std::optional<VersionFiles> variant_in(const fs::path& place, const fs::path& folder,
                                       const std::string& version) {
  for (const char* name : kVariantFiles) {
    VersionFiles files{version, place / name, FileStamp::of(place / name)};
    if (!files.stamp) continue;
    if (!FileStamp::of(place / "model.json") && !FileStamp::of(folder / "model.json")) break;
    files.is_variant = true;
    files.adapter_stamps = {FileStamp::of(place / kAdapterConfig),
                            FileStamp::of(place / kVariantFiles.back())};
    return files;
  }
  return std::nullopt;
}

void describe_by(VersionFiles& files, const fs::path& json) {
  files.json = json;
  files.json_stamp = FileStamp::of(json);
}

void tokenize_by(VersionFiles& files, const fs::path& tokenizer) {
  if (!files.json_stamp || files.is_variant || files.tokenizer_stamp) return;
  files.tokenizer = tokenizer;
  files.tokenizer_stamp = FileStamp::of(tokenizer);
}

}  // namespace

bool is_model_name(const std::string& name) {
  return !name.empty() && name.size() <= 250 && name[0] != '.' &&
         name.find_first_of("/\0", 0, 2) == std::string::npos;
}

std::string VersionFiles::identity() const {
  static_assert(std::has_unique_object_representations_v<FileStamp>);
  const std::array all{stamp,           json_stamp,        config_stamp,
                       tokenizer_stamp, adapter_stamps[0], adapter_stamps[1]};
  return {reinterpret_cast<const char*>(all.data()), sizeof all};
}

Description VersionFiles::describe() const {
  Description description = config_stamp ? Description::read_triton_config(config) : Description();
  if (json_stamp) description.add_json(json);
  return description;
}

ModelFolder::Choice ModelFolder::choice_in(const fs::path& config, const FileStamp& stamp) {
  constexpr size_t kMostKept = 20'000;
  if (!stamp) return {};
  const std::scoped_lock lock(mutex_);
  if (choices_.size() > kMostKept) choices_.clear();
  Choice& choice = choices_[config];
  if (choice.stamp == stamp) return choice;
  try {
    const Description description = Description::read_triton_config(config);
    return choice = {stamp, description.filename, description.versions, description.prefers_script};
  } catch (const Error& error) {
    choices_.erase(config);
    return {.problem = reason_for_clients(error)};
  }
}

std::vector<VersionFiles> ModelFolder::versions_in_folder(const std::string& name,
                                                          PassedOver& passed_over) {
  const fs::path folder = path_ / name;
  const fs::path config = folder / "config.pbtxt";
  const FileStamp config_stamp = FileStamp::of(config);
  const Choice choice = choice_in(config, config_stamp);
  const auto file_in = [&](const fs::path& place,
                           const std::string& version) -> std::optional<VersionFiles> {
    if (const FileStamp script = choice.prefers_script && choice.filename.empty()
                                     ? FileStamp::of(place / "model.pt")
                                     : FileStamp())
      return VersionFiles{version, place / "model.pt", script};
    if (choice.filename.empty()) {
      const std::optional<VersionFiles> program = file_at(place / "model", version);
      return program ? program : variant_in(place, folder, version);
    }
    const FileStamp stamp = FileStamp::of(place / choice.filename);
    return stamp ? std::optional(VersionFiles{version, place / choice.filename, stamp})
                 : std::nullopt;
  };
  const std::string wanted = choice.filename.empty()
                                 ? "model.pt2 or model.pt (or a variant's tensors and model.json)"
                                 : quote(choice.filename);
  std::vector<VersionFiles> all;
  for (const std::string& entry : entries_of(folder)) {
    if (!is_version_number(entry)) {
      if (looks_like_a_model(entry) ||
          (entry.find('.') == std::string::npos && file_in(folder / entry, "")))
        passed_over[concat(name, '/', entry)] = concat(
            "a model's folder serves only its ", wanted,
            ", or else that of each version, which is a whole number with no zero in front.");
    } else if (auto files = file_in(folder / entry, entry)) {
      all.push_back(std::move(*files));
    } else {
      passed_over[concat(name, '/', entry)] = concat("it has no ", wanted, '.');
    }
  }
  if (auto own = all.empty() ? file_in(folder, "1") : std::nullopt) {
    passed_over.erase(name + '/' + own->path.filename().string());
    all.push_back(std::move(*own));
  }
  if (all.empty() && FileStamp::of(folder / "model.json"))
    passed_over[name] = "it has a model.json, but no " + wanted + '.';
  if (all.empty() && config_stamp)
    passed_over[name] = !choice.problem.empty()
                            ? choice.problem
                            : "it has a config.pbtxt, but no version with a " + wanted + '.';
  std::ranges::sort(all, std::greater(), [](const VersionFiles& files) {
    return std::pair(files.version.size(), files.version);
  });
  size_t kept = 0;
  std::erase_if(all, [&](const VersionFiles& files) {
    const auto& only = choice.policy.only;
    const bool goes =
        (only && std::ranges::count(*only, files.version) == 0) || ++kept > choice.policy.newest;
    if (goes)
      passed_over[name + '/' + files.version] =
          "the version_policy of config.pbtxt leaves it out. Without one, only the newest is "
          "served.";
    return goes;
  });
  for (VersionFiles& files : all) {
    describe_by(files, files.path.parent_path() / "model.json");
    if (!files.json_stamp) describe_by(files, folder / "model.json");
    tokenize_by(files, files.path.parent_path() / "tokenizer.json");
    tokenize_by(files, folder / "tokenizer.json");
    files.config = config;
    files.config_stamp = config_stamp;
  }
  return all;
}

std::vector<VersionFiles> ModelFolder::versions_of(const std::string& name,
                                                   PassedOver* passed_over) {
  if (!is_model_name(name)) return {};
  PassedOver unwanted;
  std::optional<VersionFiles> file = file_at(path_ / name, "1");
  if (!file) return versions_in_folder(name, passed_over != nullptr ? *passed_over : unwanted);
  describe_by(*file, path_ / (name + ".json"));
  tokenize_by(*file, path_ / (name + ".tokenizer.json"));
  if (passed_over != nullptr) {
    const std::string why =
        quote(file->path.filename().string()) + " has the same name, and comes first.";
    if (!versions_in_folder(name, unwanted).empty()) (*passed_over)[name + '/'] = why;
    if (file->path.extension() == ".pt2" && FileStamp::of(path_ / (name + ".pt")))
      (*passed_over)[name + ".pt"] = why;
  }
  return {std::move(*file)};
}

std::vector<std::string> ModelFolder::names(PassedOver& passed_over) const {
  std::set<std::string> names;
  for (const fs::path entry : entries_of(path_)) {
    std::error_code ignored;
    if (fs::is_directory(path_ / entry, ignored)) {
      names.insert(entry);
    } else if (std::ranges::count(kServedEndings, entry.extension()) > 0 &&
               FileStamp::of(path_ / entry) && is_model_name(entry.stem())) {
      names.insert(entry.stem());
    } else if (looks_like_a_model(entry)) {
      passed_over[entry] =
          !FileStamp::of(path_ / entry)  ? "it is no file, or a link that leads to none."
          : !is_model_name(entry.stem()) ? "a model's name has 250 bytes at most."
                                         : "only exported programs (.pt2) and TorchScript (.pt) "
                                           "are served. Export the model with torchrig.export().";
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace torchrig::detail
