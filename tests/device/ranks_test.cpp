#include "tests/support/ranks.h"

#include "tests/device/faults.h"
#include "tests/device/steady.h"

namespace {

TEST(RanksOnDevice, ASteadyStepNeverWaitsForTheDevice) {
  if (here::is_cpu()) GTEST_SKIP() << "it needs a device";
  for (const bool sharded : {false, true}) {
    const int64_t scatters = simulated::calls_of("reduce_scatter");
    EXPECT_TRUE(same_on_all_ranks(train_without_waiting(sharded)));
    if (here::is_simulated()) {
      EXPECT_EQ(simulated::calls_of("reduce_scatter") - scatters, sharded ? kSteadySteps : 0);
    }
  }
}

TEST(RanksOnDevice, AFullyShardedStepNeverWaitsForTheDevice) {
  if (here::is_cpu()) GTEST_SKIP() << "it needs a device";
  const auto wrap = [](const auto& net) { return rig::fully_shard(net, {.block_bytes = 64}); };
  EXPECT_TRUE(same_on_all_ranks(train_without_waiting(false, wrap)));
}

// A module on the CPU goes to the device in shares. Autocast's copies would be half a model.
TEST(RanksOnDevice, AFullyShardedModelHasOnlyItsSharesAndAFewBlocksOnTheDevice) {
  SKIP_UNLESS_SIMULATED();
  constexpr int64_t kLayers = 32;
  constexpr int64_t kLayerBytes = 128 * 128 * 4;
  const Warnings of_slow_precisions;
  for (const auto precision : {rig::Precision::Float32, rig::Precision::BFloat16}) {
    nn::Sequential net;
    for (int64_t i = 0; i < kLayers; ++i) net->push_back(nn::Linear(128, 128));
    simulated::take_peak_bytes();
    const int64_t before = simulated::take_peak_bytes();
    const auto model = rig::fully_shard(net, {.block_bytes = kLayerBytes + 512});
    torch::optim::SGD sgd(net->parameters(), 0.1);
    rig::Optimizer optimizer(sgd, {.precision = precision});
    const int64_t gathers = simulated::calls_of("all_gather");
    for (int step = 0; step < 3; ++step) {
      rig::accumulate_gradients(model, optimizer, std::vector{here::ones({1, 128})},
                                [&](const Tensor& x) { return model(x).sum(); });
      optimizer.step();
    }
    // Half of the weights, half of the gradients, and what travels.
    EXPECT_LT(simulated::take_peak_bytes() - before, (kLayers + 8) * kLayerBytes);
    // Backward finds the last layer there, and the first has no use for its weight.
    if (precision == rig::Precision::Float32) {
      EXPECT_EQ(simulated::calls_of("all_gather") - gathers, 3 * ((2 * kLayers) - 2));
    }
  }
}

TEST(RanksOnDevice, ARemovedWaitInDdpIsFound) {
  SKIP_UNLESS_SIMULATED();
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net);
  const auto step = [&] {
    model(here::ones({1, 8})).sum().backward();
    torch::optim::SGD(net->parameters(), 0.1).step();
  };
  EXPECT_THAT(faults_without_waits(step), testing::Contains(HasSubstr("after all_reduce writes")));
}

TEST(RanksOnDevice, ATeamThatEndsShutsItsBackendDown) {
  SKIP_UNLESS_SIMULATED();
  const int64_t before = simulated::calls_of("shutdown");
  rig::World().split(0).all_reduce(here::ones(3));
  EXPECT_EQ(simulated::calls_of("shutdown"), before + 1);
}

TEST(RanksOnDevice, EachRankResumesOnItsOwnDevice) {
  const rig::World world;
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const auto run = [&](bool resumes) {
    auto net = make_mlp(resumes ? 1 : 0);
    const auto model = rig::make_ddp(net);
    torch::optim::LBFGS lbfgs(net->parameters(), torch::optim::LBFGSOptions(0.1).max_iter(2));
    rig::Optimizer optimizer(lbfgs);
    Tensor tracked = resumes ? Tensor() : here::full(2, world.rank());
    rig::Checkpoints checkpoints(folder, {.background = true}, net, optimizer);
    checkpoints.track("tracked", tracked);
    const auto step = [&] {
      optimizer.step([&] {
        optimizer.zero_grad();
        Tensor loss = model(torch::dropout(here::ones({4, 8}), 0.5, true)).square().mean();
        loss.backward();
        return loss;
      });
    };
    if (!checkpoints.resume()) {
      step();
      checkpoints.save();
      checkpoints.wait();
    }
    step();
    EXPECT_EQ(tracked.device(), world.device());
    EXPECT_TRUE(same(tracked, here::full(2, world.rank())));
    return net;
  };
  const auto unbroken = run(false);
  EXPECT_TRUE(same_state(run(true), unbroken));
  world.barrier();
}

}  // namespace
