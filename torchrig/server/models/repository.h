#pragma once

#include <set>

#include "torchrig/server/models/model_record.h"

namespace torchrig::detail {

/// The models that there are: a program's own, or those in a folder. It looks at the folder for
/// each question, so it serves a file that has been replaced only for a model that is kept warm,
/// and until its successor is. Any thread may call it.
class Repository : public Catalog, Immovable {
 public:
  /// A version as it is now. A program's own has no files.
  struct Located {
    /// Without loading it. Empty unless it is known that it cannot be served.
    std::string known_problem() const;
    bool is_variant() const { return files && files->is_variant; }

    std::shared_ptr<ModelRecord> record;
    std::optional<VersionFiles> files = {};
  };

  /// `host` is null for no folder.
  explicit Repository(ModelHost* host);

  void add(const std::string& name, std::shared_ptr<ServedModel> model);
  void remove(const std::string& name);

  /// Loads its program if need be.
  Found find(const std::string& name, const std::string& version) override;
  std::shared_ptr<Tally> tally_of(const std::string& name, const std::string& version) override;
  std::string base_of(const std::string& name, const std::string& version) override;

  /// These load nothing. Whether it was there when it was last asked for, or else is now.
  bool has(const std::string& name);
  /// Newest first. An empty `version` means all. Throws a StatusError if there is none.
  std::vector<Located> locate(const std::string& name, const std::string& version);
  /// Of all names, in order.
  std::vector<Located> all(PassedOver* passed_over = nullptr);
  /// Those whose programs or variants are loaded.
  std::vector<std::shared_ptr<ModelRecord>> loaded() const;

  /// Warms the newest version that loads, before that takes traffic. `again` brings back weights
  /// that were evicted since. Throws a StatusError if none can be warmed.
  void warm(const std::string& name, bool pins, bool again);
  /// The names whose warm model takes the traffic until another is warm, whatever is in the folder.
  void keep_warm(const std::set<std::string>& names);
  /// Notes for each variant among these which base it is beside, unless that is known.
  void note_bases(const std::vector<Located>& all);
  /// Frees the weights of each version that is not pinned.
  void evict(const std::string& name);

 private:
  /// What a version in the folder is made from now.
  struct Recipe {
    std::shared_ptr<ModelRecord> record;
    const VersionFiles& files;
    std::string identity;
    // These are a variant's. It has a base, or else a problem.
    std::shared_ptr<const ModelRecord::Link> link = {};
    std::shared_ptr<FileModel> base = {};
    std::string problem = {};
  };
  using Records = std::set<std::weak_ptr<ModelRecord>, std::owner_less<>>;

  std::vector<Located> locate_all(const std::string& name, PassedOver* passed_over);
  std::optional<Found> find_warm(const std::string& name, const std::string& version);
  /// With `as_base`, a variant is a problem.
  Found find_in_folder(const std::string& name, const std::string& version, bool as_base);
  /// Loads a variant's base, so it must not have any record's `loading`.
  Recipe recipe_for(const Located& located, const VersionFiles& files);
  /// Throws Error.
  std::shared_ptr<FileModel> find_base(const Description& variant);
  /// Needs the record's `loading`. `prepare` may be empty, and sees the model before any client.
  void load(const Recipe& recipe, const std::function<void(FolderModel&)>& prepare);
  void drop_unused_programs(const std::shared_ptr<ModelRecord>& newest);

  ModelHost* host_;
  std::optional<ModelFolder> folder_;
  mutable std::mutex mutex_;
  /// By name, and then by version.
  std::map<std::string, std::map<std::string, std::shared_ptr<ModelRecord>>> records_;
  Records loaded_programs_;
  /// These are small, so they have no limit.
  mutable Records loaded_variants_;
  /// By name. The model is null until one is warm.
  std::map<std::string, Found> kept_warm_;
};

}  // namespace torchrig::detail
