// What pruning leaves of several runs in one folder.
#include <random>
#include <ranges>
#include <set>

#include "tests/support/support.h"

namespace {

using Numbers = std::set<int64_t>;

Numbers numbers_in(const std::filesystem::path& folder) {
  Numbers numbers;
  for (const auto& info : rig::list_checkpoints(folder)) numbers.insert(info.number);
  return numbers;
}

TEST(Pruning, SparesAnEarlierRunThatWasNotResumed) {
  const TempFolder folder;
  const rig::CheckpointOptions options{.keep = 2, .best = {.metric = "loss"}};
  rig::Checkpoints(folder / "run", options).save({{"loss", 0}});
  rig::Checkpoints checkpoints(folder / "run", options);
  EXPECT_EQ(checkpoints.best().value_or(rig::CheckpointInfo()).number, 1);
  for (const double loss : {2, 1, 3, 4, 5}) checkpoints.save({{"loss", loss}});
  EXPECT_THAT(numbers_in(folder / "run"), ElementsAre(1, 3, 5, 6));
  EXPECT_EQ(checkpoints.best().value_or(rig::CheckpointInfo()).number, 3);
}

TEST(Pruning, SparesTheBestAndThePartsThatLaterRunsForgot) {
  const TempFolder folder;
  auto actor = make_mlp(0);
  auto critic = make_mlp(1);
  {
    rig::Checkpoints checkpoints(folder / "run", {.best = {.metric = "loss"}}, actor, critic);
    for (const double loss : {0.1, 0.5, 0.6, 0.7}) checkpoints.save({{"loss", loss}});
  }
  const Warnings of_the_critic;
  for (int job = 0; job < 3; ++job) {
    rig::Checkpoints checkpoints(folder / "run", {.keep = 1}, actor);
    checkpoints.resume();
    checkpoints.save({{"loss", 0.8}});
  }
  EXPECT_THAT(numbers_in(folder / "run"), ElementsAre(1, 4, 7));
}

// The rules of the manual, on sets that are written out in full.
class FolderHistory {
 public:
  /// A metric, and whether higher is better.
  using Order = std::pair<std::string, bool>;

  struct Line {
    Numbers members;
    /// How many of the best stay, and among which checkpoints that was last asked for.
    std::map<Order, std::pair<int, Numbers>> rules;
  };

  struct Saved {
    std::map<std::string, double> metrics;
    std::set<std::string> contents;
    Line line;
  };

  Numbers best_of(const Numbers& among, const Order& order, int count) const {
    std::set<std::pair<double, int64_t>> ranked;
    for (const int64_t number : among) {
      const auto& metrics = saved.at(number).metrics;
      if (present.contains(number) && metrics.contains(order.first))
        ranked.emplace(metrics.at(order.first) * (order.second ? -1 : 1), number);
    }
    Numbers best;
    for (const auto& entry : ranked) {
      if (std::ssize(best) < count) best.insert(entry.second);
    }
    return best;
  }

  void prune(const Line& line, int keep) {
    Numbers kept;
    for (const auto& [order, rule] : line.rules) {
      kept.merge(best_of(rule.second, order, rule.first));
      kept.merge(best_of(line.members, order, rule.first));
    }
    std::set<std::string> seen;
    int newer = 0;
    for (const int64_t number : line.members | std::views::reverse) {
      if (!present.contains(number)) continue;
      const size_t before = seen.size();
      seen.insert(saved.at(number).contents.begin(), saved.at(number).contents.end());
      if (keep > 0 && newer++ >= keep && seen.size() == before && !kept.contains(number))
        present.erase(number);
    }
  }

  std::map<int64_t, Saved> saved;
  Numbers present;
};

// One job with random options, which may resume, and then saves a few times.
void run_random_job(const std::filesystem::path& folder, std::mt19937_64& random,
                    FolderHistory& history) {
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  const FolderHistory::Order order{std::array{"", "loss", "score"}[below(3)], below(4) == 0};
  const rig::CheckpointOptions options{.keep = below(12) == 0 ? 0 : 1 + below(3),
                                       .background = below(3) == 0,
                                       .best = {order.first, order.second, 1 + below(2)}};
  nn::Linear net(1, 1);
  int value = 0;
  rig::Checkpoints checkpoints(folder, options);
  std::set<std::string> contents;
  if (below(4) > 0) checkpoints.add(*contents.insert("net").first, net);
  if (below(4) > 0) checkpoints.track(*contents.insert("value").first, value);
  FolderHistory::Line line;
  if (const int way = history.present.empty() ? 0 : below(5); way > 0) {
    const int64_t from = way > 2
                             ? *history.present.rbegin()
                             : *std::next(history.present.begin(), below(history.present.size()));
    const auto path =
        rig::list_checkpoints(
            folder)[std::distance(history.present.begin(), history.present.find(from))]
            .path;
    if (way > 2) checkpoints.resume();
    if (way == 2) checkpoints.resume_from(path);
    if (way == 1) checkpoints.load_weights(path);
    if (way > 1) line = history.saved.at(from).line;
  }
  for (int saves = below(5); saves > 0; --saves) {
    std::map<std::string, double> metrics;
    for (const char* name : {"loss", "score"}) {
      if (below(4) > 0) metrics[name] = below(20);
    }
    checkpoints.save(metrics);
    checkpoints.wait();
    const int64_t number = std::ssize(history.saved) + 1;
    line.members.insert(number);
    if (!order.first.empty()) line.rules[order] = {options.best.keep, line.members};
    history.saved[number] = {metrics, contents, line};
    history.present.insert(number);
    history.prune(line, options.keep);
    ASSERT_EQ(numbers_in(folder), history.present);
    if (order.first.empty()) continue;
    const Numbers best = history.best_of(line.members, order, 1);
    ASSERT_EQ(checkpoints.best().value_or(rig::CheckpointInfo()).number,
              best.empty() ? 0 : *best.begin());
  }
}

TEST(Pruning, LeavesExactlyWhatTheRulesKeepInRandomHistories) {
  const Warnings of_parts_that_come_and_go;
  for (uint64_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    const TempFolder folder;
    std::mt19937_64 random(seed);
    FolderHistory history;
    for (int job = 0; job < 10 && !HasFailure(); ++job)
      run_random_job(folder / "run", random, history);
  }
}

}  // namespace
