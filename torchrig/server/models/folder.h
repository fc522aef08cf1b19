#pragma once

#include <array>
#include <map>

#include "torchrig/io/file.h"
#include "torchrig/server/models/description.h"

namespace torchrig::detail {

/// The files of one version of a model, as they were when they were looked at.
struct VersionFiles {
  /// The same for the same files.
  std::string identity() const;
  /// Throws Error.
  Description describe() const;

  std::string version;
  std::filesystem::path path;
  FileStamp stamp;
  /// These two may not exist, and then have no stamp.
  std::filesystem::path json = {};
  FileStamp json_stamp = {};
  std::filesystem::path config = {};
  FileStamp config_stamp = {};
  /// Only that of a program with a description is looked for.
  std::filesystem::path tokenizer = {};
  FileStamp tokenizer_stamp = {};
  /// Whether `path` has a variant's tensors, and not a program.
  bool is_variant = false;
  /// Of peft's config, and of a file that would make the variant ambiguous.
  std::array<FileStamp, 2> adapter_stamps = {};
};

/// The reasons why what looks like a model is not served, by its path in the folder.
using PassedOver = std::map<std::string, std::string>;

/// Finds the models in a folder by their names, and reads none of them. Any thread may call it.
class ModelFolder : Immovable {
 public:
  explicit ModelFolder(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }
  /// Newest first, and none for a name that no model can have. `passed_over` may be null.
  std::vector<VersionFiles> versions_of(const std::string& name, PassedOver* passed_over);
  /// Those that may be models.
  std::vector<std::string> names(PassedOver& passed_over) const;

 private:
  /// What a config.pbtxt says of the files.
  struct Choice {
    FileStamp stamp = {};
    std::string filename = {};
    Description::VersionPolicy policy = {};
    bool prefers_script = false;
    /// Why it cannot be followed, if so. It then chooses nothing.
    std::string problem = {};
  };

  Choice choice_in(const std::filesystem::path& config, const FileStamp& stamp);
  std::vector<VersionFiles> versions_in_folder(const std::string& name, PassedOver& passed_over);

  std::filesystem::path path_;
  std::mutex mutex_;
  std::map<std::filesystem::path, Choice> choices_;
};

/// One part of a path, so it cannot lead out of the folder. Hidden files are being written.
bool is_model_name(const std::string& name);

}  // namespace torchrig::detail
