#include <thread>

#include "tests/support/ranks.h"

namespace {

// Even and odd ranks train different models, and rank r of a team has r + 1 batches.
TEST(Teams, TheOptimizerBatchNormAndJoinFollowTheModel) {
  const rig::World world;
  const int color = world.rank() % 2;
  const auto team = world.split(color);
  const auto make = [&] {
    here::manual_seed(color);
    return here::placed(
        nn::Sequential(nn::Linear(8, 4 + color), nn::Tanh(), nn::BatchNorm1d(4 + color)));
  };
  auto reference = make();
  const Tensor x = here::randn({team.size(), team.size(), 3, 8});  // Step, rank, row.
  torch::optim::SGD reference_sgd(reference->parameters(), 0.1);
  for (int step = 0; step < team.size(); ++step) {
    reference_sgd.zero_grad();
    (reference->forward(x[step].slice(0, step).flatten(0, 1)).sin().sum() / team.size()).backward();
    nn::utils::clip_grad_norm_(reference->parameters(), 0.5);
    reference_sgd.step();
  }
  for (const bool sharded : {false, true}) {
    auto net = make();
    const auto model = rig::make_ddp(net, team);
    torch::optim::SGD sgd(net->parameters(), 0.1);
    rig::Optimizer optimizer(sgd, {.sharded = sharded});
    const auto step = [&] {
      optimizer.clip_grad_norm(0.5);
      optimizer.step();
    };
    const auto loop = [&] {
      for (int batch = 0; batch <= team.rank(); ++batch) {
        optimizer.zero_grad();
        model(x[batch][team.rank()]).sin().sum().backward();
        step();
      }
    };
    sharded ? rig::join(optimizer, loop, step) : rig::join(loop, step);
    EXPECT_TRUE(same_state(net, reference, 1e-4)) << sharded;
  }
}

TEST(Teams, TheLoaderMetricsSeedsLogsAndCheckpointsTakeOne) {
  const rig::World world;
  const int color = world.rank() % 2;
  const auto team = world.split(color);
  const Tensor seeds =
      team.all_gather(here::tensor(rig::improve_reproducibility({.communicator = team})));
  EXPECT_TRUE(same(seeds, seeds[0].expand_as(seeds)));
  rig::Metrics metrics(team);
  for (const Tensor& batch : rig::make_loader(
           here::arange(7.0) + color, {.shuffle = true, .evaluation = true, .communicator = team}))
    metrics.add("value", batch);
  EXPECT_DOUBLE_EQ(metrics.reduce().at("value"), 3 + color);

  const TempFolder own;
  const rig::EventLog log(own / "events", {}, team);
  EXPECT_EQ(std::filesystem::exists(own / "events"), team.rank() == 0);

  std::string folder = own / "run";
  team.broadcast(torch::from_blob(folder.data(), {std::ssize(folder)}, torch::kByte));
  const auto net = make_mlp(color);
  const auto model = rig::make_ddp(net, team);
  EXPECT_THAT(error_of([&] { rig::Checkpoints(own / "mixed", net).save(); }),
              HasSubstr("the model's communicator"));
  rig::Checkpoints checkpoints(folder, {.communicator = team}, net);
  checkpoints.save();
  net->parameters()[0].detach().zero_();
  EXPECT_TRUE(checkpoints.resume());
  EXPECT_TRUE(same_state(net, make_mlp(color)));
}

TEST(Teams, TwoThreadsTrainOnACommunicatorEach) {
  SKIP_ON_A_DEVICE("one thread runs all of a device's backward passes");
  const rig::World world;
  const std::array nets{make_mlp(0, 64, 8), make_mlp(0, 64, 8)};
  const std::array models{rig::make_ddp(nets[0], world.split(0)),
                          rig::make_ddp(nets[1], world.split(0))};
  auto reference = make_mlp(0, 64, 8);
  const Tensor x = here::randn({12, 8});
  const auto train = [&](size_t which) {
    for (int pass = 0; pass < 30; ++pass) {
      models[which].module().zero_grad();
      models[which](own_rows(x)).sin().sum().backward();
    }
  };
  std::jthread other(train, 1);
  train(0);
  other.join();
  reference->forward(x).sin().sum().backward();
  for (const auto& net : nets) expect_mean_gradients(net, reference);
}

TEST(Teams, AnOptimizerThatIsShardedAmongOtherRanksIsRefused) {
  const rig::World world;
  if (world.size() < 4) GTEST_SKIP();
  const auto net = make_mlp(0);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  const rig::Optimizer optimizer(sgd, {.sharded = true});
  const auto model = rig::make_ddp(net, world.split(world.rank() % 2));
  EXPECT_THAT(error_of([&] { model(here::ones({1, 8})).sum().backward(); }),
              HasSubstr("OptimizerOptions::communicator"));
}

}  // namespace
