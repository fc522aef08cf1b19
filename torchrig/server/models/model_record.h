#pragma once

#include "torchrig/server/models/file_model.h"
#include "torchrig/server/models/variant_model.h"

namespace torchrig::detail {

/// One version of one name. It stays while its file is replaced, and while its program is not
/// loaded. Any thread may call it.
class ModelRecord : public Tally {
 public:
  struct View {
    /// Null unless its program is loaded, and it can be served.
    std::shared_ptr<ServedModel> model;
    /// Empty unless it is known that it cannot.
    std::string problem;
    /// Of the files that these two are about, and then of a variant's base.
    std::string identity;
  };

  /// What a variant's files say of its base, and what has been seen of that.
  struct Link {
    std::string identity;
    FileStamp stamp;
    Description description;
    /// Why the description cannot be read, if so.
    std::string problem = {};
    NotedBase noted = {};
  };

  using Tally::Tally;

  View view() const;
  ResidencyStatistics residency() const;
  /// Whether those files have been loaded, or have failed in a way that another try would not mend.
  bool has_tried(const std::string& identity) const;
  /// Null unless it is in the folder, and can be served.
  std::shared_ptr<FolderModel> folder_model() const;
  /// Reads the description, unless it has those files'.
  std::shared_ptr<const Link> link_for(const VersionFiles& files);
  /// Null if it has never been a variant.
  std::shared_ptr<const Link> latest_link() const;
  /// Does nothing if the files have changed since `link`.
  void note_base(const Link& link, const NotedBase& noted);

  /// With neither a model nor a problem, it is as if it had never been loaded.
  void set(View view, ServerClock::time_point retry = ServerClock::time_point::max());

  /// Held while its program is loaded, warmed or dropped.
  std::mutex loading;
  std::atomic<ServerClock::time_point> last_use = ServerClock::time_point();

 private:
  mutable std::mutex mutex_;
  View view_;
  std::shared_ptr<const Link> link_;
  ServerClock::time_point retry_;
  /// Of the models that it had before.
  ResidencyStatistics earlier_;
};

}  // namespace torchrig::detail
