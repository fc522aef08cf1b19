#include <semaphore>

#include "tests/pool/served.h"

namespace {

struct Learner {
  Learner() {
    here::manual_seed(0);
    net = here::placed(nn::Sequential(nn::Linear(8, 16), nn::BatchNorm1d(16), nn::Dropout(0.3),
                                      nn::Tanh(), nn::Linear(16, 2)));
    adam = std::make_unique<torch::optim::Adam>(net->parameters(), 0.01);
  }

  // Calls `at` in the forward pass, in backward, and before the optimizer's step.
  void step(const std::function<void(int)>& at = [](int) {}) {
    adam->zero_grad();
    const Tensor output = net->forward(here::randn({6, 8}));
    at(0);
    output.register_hook([&](const Tensor&) { at(1); });
    const Tensor loss = output.square().mean();
    loss.backward();
    loss.item<float>();
    at(2);
    adam->step();
  }

  nn::Sequential net;
  std::unique_ptr<torch::optim::Adam> adam;
};

nn::Sequential undisturbed(int64_t steps) {
  Learner learner;
  for (int64_t i = 0; i < steps; ++i) learner.step();
  return learner.net;
}

TEST(Preemption, StopsAtTheNextOperatorAndUnwindsOnlyBeforeTheOptimizer) {
  for (const int64_t workspace : {int64_t{0}, Served::kBytes}) {
    for (const int place : {0, 1, 2}) {
      SCOPED_TRACE(c10::str("workspace ", workspace, ", place ", place));
      const TempFolder folder;
      rig::ModelPool pool({.device = here::device(), .capacity_bytes = Served::kBytes},
                          {.poison = true});
      const Served model(pool, folder, 1);
      Learner learner;
      std::binary_semaphore reached(0);
      bool paused = false;
      const auto step = [&](int64_t index) {
        learner.step([&](int at) {
          if (index != 1 || at != place || std::exchange(paused, true)) return;
          reached.release();
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
        });
      };
      auto task = pool.train(learner.net, step, {.steps = 4, .workspace_bytes = workspace});
      reached.acquire();
      model.handle.run([&](nn::SequentialImpl& net) {
        EXPECT_TRUE(same(net.forward(model.input), model.expected));
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        EXPECT_EQ(task.steps_done(), workspace > 0 && place == 2 ? 2 : 1);
      });
      task.wait();
      EXPECT_EQ(pool.stats().steps_redone, workspace > 0 && place < 2 ? 1 : 0);
      EXPECT_TRUE(same_state(learner.net, undisturbed(4)));
    }
  }
}

TEST(Preemption, RandomRequestsLeaveTheWeightsBitIdentical) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 2 * Served::kBytes},
                      {.poison = true});
  const Served small(pool, folder, 1);
  const Served large(pool, folder, 2, 64, 9);
  Learner learner;
  auto task = pool.train(learner.net, [&](int64_t) { learner.step(); },
                         {.workspace_bytes = Served::kBytes});
  std::mt19937_64 random(0);
  for (int i = 0; i < 200 || task.steps_done() < 20; ++i) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (i < 200 ? 2000 : 50'000)));
    here::rand(1);  // Other users of the process's generator must not matter.
    EXPECT_TRUE((random() % 2 == 0 ? small : large).answers());
  }
  task.stop();
  EXPECT_GT(pool.stats().steps_redone, 0);
  EXPECT_TRUE(same_state(learner.net, undisturbed(task.steps_done())));
}

TEST(Preemption, AStepsExceptionReachesWaitAndDebugModeRunsThere) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 4096});
  const auto net = make_mlp(0);
  EXPECT_THROW(pool.train(net, [](int64_t) { throw std::domain_error("diverged"); }).wait(),
               std::domain_error);
  const rig::DebugEnabled debug;
  std::vector<std::thread::id> threads;
  pool.train(net, [&](int64_t) { threads.push_back(std::this_thread::get_id()); }, {.steps = 2})
      .wait();
  EXPECT_EQ(threads, std::vector(2, std::this_thread::get_id()));
}

}  // namespace
