#pragma once

#include "torchrig/server/models/file_model.h"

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
    /// Of the files that these two are about.
    std::string identity;
  };

  using Tally::Tally;

  View view() const;
  ResidencyStatistics residency() const;
  /// Whether those files have been loaded, or have failed in a way that another try would not mend.
  bool has_tried(const VersionFiles& files) const;

  /// With neither a model nor a problem, it is as if it had never been loaded.
  void set(View view, ServerClock::time_point retry = ServerClock::time_point::max());

  /// Held while its program is loaded, warmed or dropped.
  std::mutex loading;
  std::atomic<ServerClock::time_point> last_use = ServerClock::time_point();

 private:
  mutable std::mutex mutex_;
  View view_;
  ServerClock::time_point retry_;
  /// Of the models that it had before.
  ResidencyStatistics earlier_;
};

}  // namespace torchrig::detail
