#include "torchrig/exported/equal_programs.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "torchrig/io/checksum.h"

namespace torchrig::detail {
namespace {

// All that a model is made from, but for the values of its weights.
struct ProgramSource {
  struct Record {
    uint64_t offset;
    uint64_t size;
  };

  // Equal for equal sources: the options, and the name, size and checksum of each record.
  std::string key;
  std::filesystem::path path;
  FileStamp stamp;
  std::vector<Record> records = {};
};

// Empty if it would be slow to compare, or if the model depends on which weights have values.
std::optional<ProgramSource> source_of(const Pt2Archive& archive, const ExportedOptions& options,
                                       const std::vector<Pt2Archive::Payload>& payloads) {
  constexpr uint64_t kMostCompared = 64 << 20;
  if (std::ranges::any_of(payloads, [](const auto& each) { return !each.stored.blob; }))
    return std::nullopt;
  const InputFile& file = *archive.zip().file();
  ProgramSource source{
      concat(quote(archive.name()), quote(options.program), options.use_graph_gradients,
             options.same_in_eval, comma_list(options.disabled_passes)),
      file.anchored_path(), file.stamp()};
  uint64_t bytes = 0;
  for (const std::string& name : archive.zip().names()) {
    if ((name.starts_with("data/weights/") && !name.ends_with(".json")) ||
        name.starts_with("data/sample_inputs/") || name == ".data/serialization_id" ||
        name == kOriginalsRecord)
      continue;
    const Blob record = archive.zip().record(name);
    bytes += record.size;
    if (!record.is_in_file() || bytes > kMostCompared) return std::nullopt;
    source.key +=
        concat('\n', name, ' ', record.size, ' ', checksum(file, record.offset, record.size));
    source.records.push_back({record.offset, record.size});
  }
  return source;
}

bool has_equal_bytes(const ProgramSource& own, const InputFile& file, const ProgramSource& other) {
  if (FileStamp::of(other.path) != other.stamp) return false;
  try {
    const InputFile other_file(other.path);
    return other_file.stamp() == other.stamp &&
           std::ranges::equal(own.records, other.records, [&](const auto& a, const auto& b) {
             return file.read(a.offset, a.size) == other_file.read(b.offset, b.size);
           });
  } catch (const Error&) {
    return false;  // It has just gone.
  }
}

// A module may change its own model, so others start from the one that was loaded.
struct LoadedModel {
  ProgramSource source;
  const ExportedModel as_loaded;
  ExportedModel own = as_loaded;
};

class LoadedModels {
 public:
  // The latest first, since their files are the likeliest to be there.
  std::vector<std::shared_ptr<LoadedModel>> with_key(const std::string& key) {
    constexpr size_t kMostTried = 8;
    std::vector<std::shared_ptr<LoadedModel>> found;
    const std::scoped_lock lock(mutex_);
    for (auto [first, next] = all_.equal_range(key); next != first && found.size() < kMostTried;) {
      if (auto model = (--next)->second.lock()) found.push_back(std::move(model));
    }
    return found;
  }

  void add(const std::shared_ptr<LoadedModel>& model) {
    const std::scoped_lock lock(mutex_);
    all_.emplace(model->source.key, model);
    if (all_.size() < 2 * size_when_tidied_) return;
    std::erase_if(all_, [](const auto& entry) { return entry.second.expired(); });
    size_when_tidied_ = all_.size();
  }

 private:
  std::mutex mutex_;
  std::multimap<std::string, std::weak_ptr<LoadedModel>> all_;
  size_t size_when_tidied_ = 0;
};

ExportedModel with_weights_in(ExportedModel model,
                              const std::vector<Pt2Archive::Payload>& payloads) {
  std::unordered_map<std::string, const StoredTensor*> by_name;
  for (const auto& payload : payloads) by_name.emplace(payload.stored.name, &payload.stored);
  for (auto& weight : model.weights)
    weight.payload.stored = *by_name.at(weight.payload.stored.name);
  return model;
}

}  // namespace

std::shared_ptr<ExportedModel> read_model(const std::vector<NamedProgram>& programs, bool is_folder,
                                          const ExportedOptions& options) {
  static auto& loaded = *new LoadedModels;  // Never freed: a module may be a static too.
  const Pt2Archive& archive = programs[0].archive;
  // Which weights of several programs are one depends on their values.
  const bool may_share = !options.load_weights && !is_folder && programs.size() == 1;
  const auto payloads = may_share ? archive.payloads() : std::vector<Pt2Archive::Payload>();
  std::optional<ProgramSource> source =
      may_share ? source_of(archive, options, payloads) : std::nullopt;
  if (!source) return std::make_shared<ExportedModel>(programs, is_folder, options);

  const auto others = loaded.with_key(source->key);
  const auto equal = std::ranges::find_if(others, [&](const auto& other) {
    return has_equal_bytes(*source, *archive.zip().file(), other->source);
  });
  const auto model = std::make_shared<LoadedModel>(
      std::move(*source), equal != others.end() ? with_weights_in((*equal)->as_loaded, payloads)
                                                : ExportedModel(programs, is_folder, options));
  loaded.add(model);
  return {model, &model->own};
}

}  // namespace torchrig::detail
