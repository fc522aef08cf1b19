#pragma once

#include <thread>

#include "torchrig/server/models/repository.h"

namespace torchrig::detail {

/// The thread that looks after a folder between requests. It warms the models that are to be warm,
/// knows whether the server is ready, and logs what is passed over and what the pool has moved.
class Upkeep : Immovable {
 public:
  /// Has looked at the folder once when it returns. `each_round` is called on its thread.
  Upkeep(ModelHost& host, Repository& repository, std::function<void()> each_round);

  /// Empty if it is ready. Any thread may call this.
  std::string why_not_ready() const;

 private:
  struct Wish {
    std::string identity;
    bool is_kept_warm = false;
    bool is_pinned = false;
  };

  void look_after(const std::stop_token& stop);
  void scan();
  void read_wishes(const std::vector<Repository::Located>& all);
  bool has_a_working_model(const std::vector<Repository::Located>& all);
  void warm_all();
  void log_moves();

  ModelHost& host_;
  Repository& repository_;
  std::function<void()> each_round_;
  ServerClock::time_point next_scan_;
  PassedOver passed_over_;
  /// What the description of each name's newest version asks for.
  std::map<std::string, Wish> wishes_;
  /// By name, whether it is pinned.
  std::map<std::string, bool> kept_warm_;
  std::map<std::string, std::string> warming_problems_;
  /// By name and version.
  std::map<std::pair<std::string, std::string>, ResidencyStatistics> logged_;
  std::atomic<bool> are_all_broken_ = false;
  std::atomic<bool> is_preloaded_ = false;
  std::jthread thread_;
};

}  // namespace torchrig::detail
