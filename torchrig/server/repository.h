#pragma once

#include "torchrig/server/model_files.h"
#include "torchrig/server/statistics.h"

namespace torchrig::detail {

/// One version of one name. It stays while its file is replaced.
class ModelRecord : Immovable {
 public:
  ModelRecord(std::string own_name, std::string own_version)
      : name(std::move(own_name)), version(std::move(own_version)) {}

  template <typename Change>
  void count(const Change& change) {
    const std::scoped_lock lock(mutex_);
    change(statistics_);
  }
  NamedStatistics statistics() const;

  const std::string name;
  const std::string version;

 private:
  friend class Repository;
  void set(std::shared_ptr<ServedModel> model, std::string problem);

  /// Held while a file is loaded, and guards the three below it.
  std::mutex loading_;
  FileStamp stamp_;
  FileStamp description_stamp_;
  ServerClock::time_point retry_;

  mutable std::mutex mutex_;
  std::shared_ptr<ServedModel> model_;
  std::string problem_;
  ModelStatistics statistics_;
};

/// The models that there are: a program's own, and those in a folder. It looks at the folder for
/// each question, so it never serves a file that has been replaced. Any thread may call it.
class Repository : Immovable {
 public:
  struct Found {
    std::shared_ptr<ModelRecord> record;
    /// Null if it cannot be served, and then `problem` says why.
    std::shared_ptr<ServedModel> model;
    std::string problem;

    /// Throws a StatusError if it is null.
    ServedModel& ready() const;
  };

  /// `files` is null for no folder.
  explicit Repository(ModelFiles* files) : files_(files) {}

  void add(const std::string& name, std::shared_ptr<ServedModel> model);
  void remove(const std::string& name);

  /// Newest first, without loading any. An empty `version` means all. Throws a StatusError if there
  /// is none.
  std::vector<std::shared_ptr<ModelRecord>> versions(const std::string& name,
                                                     const std::string& version);
  /// Loads its program if need be. An empty `version` means the newest that loads.
  Found find(const std::string& name, const std::string& version);
  /// Whether the name was there when it was last asked for.
  bool knows(const std::string& name) const;
  /// Of all names, in order, without loading any.
  std::vector<std::shared_ptr<ModelRecord>> all();

 private:
  struct Located {
    std::shared_ptr<ModelRecord> record;
    std::filesystem::path path = {};
    FileStamp stamp = {};
  };
  struct Entry {
    bool is_programs = false;
    std::map<std::string, std::shared_ptr<ModelRecord>> versions;
  };

  std::vector<Located> locate(const std::string& name, const std::string& version);
  Found open(const Located& located);

  ModelFiles* files_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace torchrig::detail
