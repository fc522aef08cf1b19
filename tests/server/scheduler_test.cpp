// The scheduler alone, with a clock that the tests move.

#include "torchrig/server/scheduling/scheduler.h"

#include "tests/support/support.h"

namespace {

using namespace std::chrono_literals;
using rig::detail::Request;
using rig::detail::Scheduler;
using rig::detail::SequenceState;
using rig::detail::ServerClock;
using rig::detail::Status;

struct IdleResponder : rig::detail::Responder {
  bool is_given_up() const override { return has_left; }
  bool start() override { return true; }
  void accept(const rig::detail::TensorsByName& /*outputs*/) override {}
  void succeed(const std::string& /*version*/, rig::detail::TensorsByName /*outputs*/) override {}
  void fail(const rig::detail::StatusError& /*error*/) override {}

  bool has_left = false;
};

class Scheduling : public testing::Test {
 protected:
  // `label` tells requests apart.
  static Request request(const std::string& model, float label = 0) {
    return {.model = model,
            .inputs = {{"x", torch::full({1, 2}, label)}},
            .responder = std::make_shared<IdleResponder>()};
  }
  static Request step(const std::string& id, float label, bool starts = false) {
    Request made = request("m", label);
    made.step = {id, starts};
    return made;
  }
  static float label_of(const Request& request) {
    return request.inputs[0].second[0][0].item<float>();
  }
  static auto state_of(int64_t bytes) {
    return std::make_shared<const SequenceState>(
        SequenceState{"3", "", 10s, {}, {torch::zeros({bytes}, torch::kByte)}});
  }

  void add(const std::string& model, int count) {
    for (int i = 0; i < count; ++i) EXPECT_TRUE(scheduler_.add(request(model)).empty());
  }

  std::optional<Scheduler::Turn> take(int runner = 0) {
    std::stop_source at_once;
    at_once.request_stop();
    return scheduler_.take(runner, at_once.get_token());
  }

  Scheduler::Turn taken(int runner = 0) {
    std::optional<Scheduler::Turn> turn = take(runner);
    if (!turn) throw std::logic_error("The scheduler has no turn for the runner.");
    return std::move(*turn);
  }

  // One turn, in which each request takes the time that its model's name says.
  std::vector<Request> run(int64_t most_rows = 1) {
    Scheduler::Turn turn = taken();
    std::vector batch{turn.first};
    scheduler_.fill(batch, most_rows);
    const std::map<std::string, ServerClock::duration> times{{"slow", 100ms},
                                                             {"also slow", 100ms},
                                                             {"very slow", 3s},
                                                             {"medium", 10ms},
                                                             {"also medium", 10ms}};
    const auto time = batch.size() * (times.contains(turn.model) ? times.at(turn.model) : 1ms);
    std::vector<const Request*> all;
    all.reserve(batch.size());
    for (const Request& each : batch) all.push_back(&each);
    now_ += time;
    scheduler_.record_call(all, time);
    scheduler_.end(turn);
    return batch;
  }

  ServerClock::time_point now_ = ServerClock::time_point(1h);
  Scheduler scheduler_{
      {.max_queue = 500, .max_state_bytes = 10'000, .call_limit = 16s, .now = [this] {
         return now_;
       }}};
};

TEST_F(Scheduling, ATurnTakesAlongItsFamilyAndEachMemberPaysForItsRows) {
  add("base", 1);
  run();
  add("first", 1);
  add("second", 6);
  add("third", 1);
  Scheduler::Turn turn = taken();
  std::vector batch{turn.first};
  std::vector<Scheduler::Waiting> others = scheduler_.waiting_beside(turn.first);
  ASSERT_EQ(others.size(), 2);
  for (const char* name : {"first", "second", "third"}) scheduler_.join_family(name, "base");
  for (auto& other : others) other.most_rows = other.model == "second" ? 64 : 4;
  // Only the base has been measured, and the third allows no batch that is as large.
  scheduler_.take_along(turn, batch, 64, others);
  EXPECT_EQ(batch.size(), 7);
  now_ += 70ms;
  scheduler_.end(turn);

  for (const char* name : {"second", "first"}) add(name, 1);
  for (const char* name : {"third", "first", "second"}) EXPECT_EQ(run()[0].model, name);
}

TEST_F(Scheduling, ModelsShareTheTimeAndNotTheTurns) {
  add("slow", 10);
  add("quick", 500);
  std::map<std::string, int> turns;
  for (int i = 0; i < 404; ++i) ++turns[run()[0].model];
  EXPECT_NEAR(turns["slow"], 4, 1);
}

TEST_F(Scheduling, AModelThatWasIdleGoesNextAndHasSavedNothing) {
  add("slow", 100);
  for (int i = 0; i < 50; ++i) run();
  add("also slow", 50);
  EXPECT_EQ(run()[0].model, "also slow");
  std::map<std::string, int> turns;
  for (int i = 0; i < 10; ++i) ++turns[run()[0].model];
  EXPECT_NEAR(turns["slow"], 5, 1);
}

TEST_F(Scheduling, ABatchIsSizedByTheMeasuredTime) {
  for (const auto& [model, rows] : {std::pair("quick", 160), {"slow", 2}, {"very slow", 1}}) {
    now_ += 2s;
    add(model, rows + 2);
    EXPECT_EQ(run(400).size(), 1) << "it is not measured yet";
    EXPECT_NEAR(run(400).size(), rows, 0.01 * rows) << model;
    run(400);
  }
}

TEST_F(Scheduling, BatchesAreShorterOnlyWhileAQuickModelIsInUse) {
  add("quick", 1);
  run();
  add("medium", 300);
  for (int i = 0; i < 9; ++i) EXPECT_EQ(run(64).size(), 1);
  now_ += 1s;
  EXPECT_EQ(run(8).size(), 8);
  add("also medium", 1);
  EXPECT_EQ(run(8)[0].model, "also medium");
  EXPECT_NEAR(run(8).size(), 4, 1) << "four of the other's calls";
}

TEST_F(Scheduling, OnlyRequestsOfOneMethodVersionAndShapeAreJoined) {
  add("m", 2);
  run();
  std::vector others(3, request("m"));
  others[0].method = "act";
  others[1].version = "2";
  others[2].inputs[0].second = torch::ones({1, 3});
  for (Request& other : others) scheduler_.add(std::move(other));
  add("m", 1);
  EXPECT_EQ(run(64).size(), 2);
  EXPECT_EQ(scheduler_.loads()["m"].waiting, 3);
}

TEST_F(Scheduling, PriorityOrdersAModelsOwnRequestsAndNoOthers) {
  add("other", 1);
  float label = 0;
  for (const uint64_t priority : {3, 2, 1, 2, 1}) {
    Request made = request("m", label++);
    made.priority = priority;
    scheduler_.add(std::move(made));
  }
  EXPECT_EQ(run()[0].model, "other");
  for (const float expected : {2, 4, 1, 3, 0}) EXPECT_EQ(label_of(run()[0]), expected);
}

TEST_F(Scheduling, AFullQueueFirstDropsThoseWhoHaveLeft) {
  const Request leaving = request("m", 7);
  scheduler_.add(leaving);
  add("m", 499);
  EXPECT_EQ(scheduler_.add(request("m")).at(0).second.status, Status::QueueFull);
  dynamic_cast<IdleResponder&>(*leaving.responder).has_left = true;
  const auto refused = scheduler_.add(request("m"));
  ASSERT_EQ(refused.size(), 1);
  EXPECT_EQ(label_of(refused[0].first), 7);
}

TEST_F(Scheduling, AnyFreeRunnerServesButNotAModelThatIsBusyOrAnothers) {
  add("a", 2);
  add("b", 2);
  const Scheduler::Turn first = taken(0);
  scheduler_.keep_to_one_runner("a");
  Scheduler::Turn second = taken(1);
  EXPECT_EQ(second.model, "b");
  second.first.runner = 0;
  scheduler_.put_back(second.first);
  EXPECT_EQ(taken(2).first.runner, -1);
  EXPECT_FALSE(take(3));
  scheduler_.end(first);
  EXPECT_EQ(taken(3).model, "a");
  EXPECT_EQ(taken(0).model, "b");
}

TEST_F(Scheduling, ASequencesStepsRunInOrderOnItsVersion) {
  add("m", 1);
  run();
  scheduler_.add(step("a", 0, true));
  Request urgent = step("a", 1);
  urgent.priority = 1;
  scheduler_.add(urgent);
  scheduler_.add(step("b", 2, true));
  const std::vector<Request> starts = run(64);
  ASSERT_EQ(starts.size(), 2);
  EXPECT_EQ(label_of(starts[0]) + label_of(starts[1]), 2);
  EXPECT_FALSE(take());
  const auto state = state_of(10);
  scheduler_.advance(starts[0], state);
  const Request next = run()[0];
  EXPECT_EQ(next.state, state);
  EXPECT_EQ(next.version, "3");
}

TEST_F(Scheduling, AFailedStepCanBeTriedAgainButIsNeverSkipped) {
  scheduler_.add(step("a", 0, true));
  scheduler_.advance(run()[0], state_of(10));
  scheduler_.add(step("a", 1));
  scheduler_.fail_step(run()[0], Status::ModelFailed);

  // Nor does a stranger's start end it.
  scheduler_.add(step("a", 9, true));
  scheduler_.add(step("a", 1));
  scheduler_.add(step("a", 2));
  scheduler_.fail_step(run()[0], Status::Conflict);
  const Request again = run()[0];
  EXPECT_NE(again.state, nullptr);
  scheduler_.fail_step(again, Status::ModelFailed);
  EXPECT_EQ(run()[0].state, nullptr);
}

TEST_F(Scheduling, AStepThatHasWaitedTooLongCanBeSentAgain) {
  scheduler_.add(step("a", 0, true));
  scheduler_.advance(run()[0], state_of(10));
  const Request late = step("a", 1);
  scheduler_.add(late);
  dynamic_cast<IdleResponder&>(*late.responder).has_left = true;
  EXPECT_EQ(scheduler_.add(step("a", 2)).size(), 1);
  const Request again = run()[0];
  EXPECT_EQ(label_of(again), 2);
  EXPECT_NE(again.state, nullptr);
}

TEST_F(Scheduling, AStepThatFindsTheQueueFullEndsTheStepsAfterIt) {
  scheduler_.add(step("a", 0, true));
  add("m", 499);
  EXPECT_EQ(scheduler_.add(step("a", 1)).size(), 1);
  scheduler_.advance(run()[0], state_of(10));
  EXPECT_EQ(scheduler_.loads()["m"].sequences.live, 0);
}

TEST_F(Scheduling, StatesHaveALimitAndEndWhenIdle) {
  const auto start = [&](const std::string& id) {
    scheduler_.add(step(id, 0, true));
    const Request first = run()[0];
    const rig::detail::AtExit end([&, state = state_of(6000)] {
      scheduler_.advance(first, std::uncaught_exceptions() > 0 ? nullptr : state);
    });
    scheduler_.make_room(first, 6000);
  };
  start("a");
  now_ += 9s;
  EXPECT_THAT(error_of([&] { start("b"); }), HasSubstr("--max-state"));
  now_ += 2s;
  start("b");
  EXPECT_EQ(scheduler_.loads()["m"].sequences.live, 1);
  scheduler_.add(step("a", 1));
  EXPECT_EQ(run()[0].state, nullptr);
  now_ += 2min;
  scheduler_.tidy();
  EXPECT_EQ(scheduler_.loads()["m"].sequences.bytes, 0);
}

}  // namespace
