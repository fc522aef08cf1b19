#include "torchrig/server/repository.h"

#include <set>

#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

struct VersionFile {
  std::string version;
  fs::path path;
  FileStamp stamp;
};

// One part of a path, so it cannot lead out of the folder. Hidden files are being written.
bool is_model_name(const std::string& name) {
  return !name.empty() && name.size() <= 250 && name[0] != '.' &&
         name.find_first_of("/\0", 0, 2) == std::string::npos;
}

bool add_file_at(const std::string& stem, const std::string& version,
                 std::vector<VersionFile>& files) {
  return std::ranges::any_of(std::array{".pt2", ".pt"}, [&](const char* ending) {
    const FileStamp stamp = FileStamp::of(stem + ending);
    if (stamp) files.push_back({version, stem + ending, stamp});
    return static_cast<bool>(stamp);
  });
}

std::vector<VersionFile> files_of(const fs::path& stem) {
  std::vector<VersionFile> files;
  if (add_file_at(stem, "1", files)) return files;
  std::error_code error;
  for (fs::directory_iterator entry(stem, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string version = entry->path().filename();
    if (version.find_first_not_of("0123456789") == std::string::npos &&
        (version[0] != '0' || version == "0"))
      add_file_at(entry->path() / "model", version, files);
  }
  std::ranges::sort(files, std::greater(), [](const VersionFile& file) {
    return std::pair(file.version.size(), file.version);
  });
  return files;
}

}  // namespace

NamedStatistics ModelRecord::statistics() const {
  std::unique_lock lock(mutex_);
  NamedStatistics named{name, version, statistics_};
  named.statistics.is_ready = problem_.empty();
  const std::shared_ptr<ServedModel> model = model_;
  lock.unlock();
  if (!model) return named;
  const PoolStats stats = model->pool_stats();
  named.statistics.loads += stats.loads;
  named.statistics.evictions += stats.evictions;
  named.statistics.workers_lost += model->workers_lost();
  named.statistics.bytes_in_use = stats.bytes_in_use;
  named.statistics.is_ready = model->obstacle().empty();
  return named;
}

void ModelRecord::set(std::shared_ptr<ServedModel> model, std::string problem) {
  const ModelStatistics before = statistics().statistics;
  const std::scoped_lock lock(mutex_);
  statistics_.loads = before.loads;
  statistics_.evictions = before.evictions;
  statistics_.workers_lost = before.workers_lost;
  if (!problem.empty() && problem != problem_)
    warn(concat(quote(name), " cannot be served: ", problem));
  model_.swap(model);
  problem_ = std::move(problem);
}

ServedModel& Repository::Found::ready() const {
  if (!model)
    throw StatusError(kUnavailable, "The model ", quote(record->name),
                      " cannot be served: ", problem);
  return *model;
}

void Repository::add(const std::string& name, std::shared_ptr<ServedModel> model) {
  if (!is_model_name(name))
    fail("A model cannot be named ", quote(name),
         ". Use 1 to 250 bytes, with no slash and no dot in front.");
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[name];
  entry.is_programs = true;
  entry.versions.try_emplace("1", std::make_shared<ModelRecord>(name, "1"))
      .first->second->set(std::move(model), "");
}

void Repository::remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (entries_.erase(name) == 0) fail("The server has no model ", quote(name), '.');
}

bool Repository::knows(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(name);
}

std::vector<Repository::Located> Repository::locate(const std::string& name,
                                                    const std::string& version) {
  const auto files = files_ != nullptr && is_model_name(name)
                         ? files_of(files_->options().folder / name)
                         : std::vector<VersionFile>();
  // What has gone is destroyed after the lock.
  Entry old;
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[name];
  std::vector<Located> found;
  if (entry.is_programs) {
    found.push_back({entry.versions.begin()->second});
  } else {
    std::swap(old, entry);
    for (const VersionFile& file : files) {
      auto& record = entry.versions[file.version] = old.versions[file.version];
      if (!record) record = std::make_shared<ModelRecord>(name, file.version);
      found.push_back({record, file.path, file.stamp});
    }
  }
  if (found.empty()) {
    entries_.erase(name);
    throw StatusError(kNotFound, "There is no model ", quote(name),
                      ". POST /v2/repository/index lists those that there are.");
  }
  const std::string newest = found[0].record->version;
  std::erase_if(found, [&](const Located& each) {
    return !version.empty() && each.record->version != version;
  });
  if (found.empty())
    throw StatusError(kNotFound, "The model ", quote(name), " has no version ", quote(version),
                      ". Its newest is ", newest, '.');
  return found;
}

Repository::Found Repository::open(const Located& located) {
  ModelRecord& record = *located.record;
  const std::scoped_lock loading(record.loading_);
  if (!located.path.empty()) {
    const fs::path description = fs::path(located.path).replace_extension(".json");
    const FileStamp description_stamp = FileStamp::of(description);
    if (located.stamp != record.stamp_ || description_stamp != record.description_stamp_ ||
        ServerClock::now() > record.retry_) {
      const ProgramFile file{located.path, located.stamp};
      file.require_unchanged();
      try {
        record.set(files_->load(record.name, file.path, file.stamp,
                                description_stamp ? description : fs::path()),
                   "");
        record.retry_ = ServerClock::time_point::max();
      } catch (const std::exception& error) {
        file.require_unchanged();
        std::string problem = reason(error);
        // Clients need not know where the folder is.
        const std::string folder = escape((files_->options().folder / "").string());
        for (size_t at = 0; (at = problem.find(folder, at)) != std::string::npos;)
          problem.erase(at, folder.size());
        if (kind_of(error) == Error::Kind::Capacity)
          problem += " The server's option is --capacity.";
        record.set(nullptr, problem);
        record.retry_ = kind_of(error) == Error::Kind::System
                            ? ServerClock::now() + std::chrono::seconds(2)
                            : ServerClock::time_point::max();
      }
      record.stamp_ = located.stamp;
      record.description_stamp_ = description_stamp;
    }
  }
  const std::scoped_lock lock(record.mutex_);
  if (const std::string obstacle = record.model_ ? record.model_->obstacle() : "";
      !obstacle.empty())
    return {located.record, nullptr, obstacle + '.'};
  return {located.record, record.model_, record.problem_};
}

Repository::Found Repository::find(const std::string& name, const std::string& version) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    try {
      std::optional<Found> newest;
      for (const Located& located : locate(name, version)) {
        Found found = open(located);
        if (found.model) return found;
        if (!newest) newest = std::move(found);
      }
      if (newest) return *newest;
    } catch (const FileHasChanged&) {
      continue;
    }
  }
  throw StatusError(kUnavailable, "The file of ", quote(name), " is being written. Try again.");
}

std::vector<std::shared_ptr<ModelRecord>> Repository::versions(const std::string& name,
                                                               const std::string& version) {
  std::vector<std::shared_ptr<ModelRecord>> records;
  for (Located& located : locate(name, version)) records.push_back(std::move(located.record));
  return records;
}

std::vector<std::shared_ptr<ModelRecord>> Repository::all() {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(files_ != nullptr ? files_->options().folder : fs::path(),
                                    error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const fs::path& path = entry->path();
    names.insert(path.extension() == ".pt2" || path.extension() == ".pt" ? path.stem()
                                                                         : path.filename());
  }
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& entry : entries_) names.insert(entry.first);
  }
  std::vector<std::shared_ptr<ModelRecord>> records;
  for (const std::string& name : names) {
    try {
      std::ranges::reverse_copy(versions(name, ""), std::back_inserter(records));
    } catch (const StatusError&) {
      continue;
    }
  }
  return records;
}

}  // namespace torchrig::detail
