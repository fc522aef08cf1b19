// Ranks that do different things with a fully sharded model get the right result, or an error.

#include <random>

#include "tests/sharding/sharded.h"

namespace {

TEST(ShardedBranches, RanksThatTakeRandomPathsTrainAsUnderDdp) {
  const rig::World world;
  for (const bool share_memory : {true, false}) {
    expect_like_ddp(
        [&] {
          return std::make_shared<Layers>(
              [random = std::mt19937(world.rank())](Layers& own, Tensor x) mutable {
                for (size_t left = 1 + (random() % 5); left > 0; --left)
                  x = own.through(random() % 4, x);
                return x;
              });
        },
        {}, {.block_bytes = 300, .share_memory = share_memory});
  }
}

TEST(ShardedBranches, TeamsThatUseDifferentWeightsTrainAsUnderDdp) {
  const rig::World world;
  if (world.size() % 2 != 0) GTEST_SKIP() << "it needs two equal teams";
  const auto make = layers_with([&](Layers& own, const Tensor& x) {
    return own.through(world.rank() % 2, own.through(2, x));
  });
  auto replicated = replicated_trainee(make());
  const auto net = make();
  Trainee sharded(net, rig::fully_shard(net, world.split(world.rank() % 2), kSmallBlocks));
  for (int64_t step = 0; step < 2; ++step)
    EXPECT_TRUE(close(sharded.step(step), replicated.step(step)));
  EXPECT_TRUE(same_whole_state(net, replicated.net, 1e-5));
}

TEST(ShardedBranches, AnEvaluationLoaderMayGiveTheRanksUnequalNumbersOfBatches) {
  const rig::World world;
  auto run = sharded_trainee(make_mlp(0, 16, 3));
  auto reference = make_mlp(0, 16, 3);
  for (const int64_t count : {1, (2 * world.size()) + 1}) {
    torch::manual_seed(0);
    const Tensor rows = torch::randn({count, 8});
    const rig::Evaluation scope(run.net);
    const Tensor sum = here::zeros({});
    for (const Tensor& batch : rig::make_loader(rows, {.batch_size = 1, .evaluation = true}))
      sum.add_(run.model(batch).sum());
    EXPECT_TRUE(close(world.all_reduce(sum), reference->forward(rows.to(here::device())).sum()));
  }
  run.step(0);
}

TEST(ShardedBranches, ARankThatEvaluatesWhileTheOthersTrainIsAnErrorOnAll) {
  auto run = sharded_trainee(make_mlp(0));
  EXPECT_THAT(error_of([&] {
                const torch::AutoGradMode mode(rig::World().rank() > 0);
                return run.model(rows_of_step(0));
              }),
              AllOf(HasSubstr("rank 0 evaluates it, but rank 1 runs it with gradients"),
                    HasSubstr("together")));
  EXPECT_TRUE(close(run.step(0), replicated_trainee(make_mlp(0)).step(0)));
}

TEST(ShardedBranches, ARankThatSkipsBackwardIsAnErrorOnAll) {
  auto run = sharded_trainee(make_mlp(0));
  const Tensor loss = run.model(rows_of_step(0)).sum();
  EXPECT_THAT(error_of<std::exception>(
                  [&] { rig::World().rank() == 0 ? run.optimizer.step() : loss.backward(); }),
              HasSubstr("rank 0 steps or clips it, but rank 1 is in its backward pass"));
  EXPECT_TRUE(close(run.step(0), replicated_trainee(make_mlp(0)).step(0)));
}

TEST(ShardedBranches, ABackwardThatThrowsLeavesNothingBehindOnceCleared) {
  bool throws = true;
  const auto make = layers_with([&](Layers& own, const Tensor& x) {
    const Tensor middle = own.through(0, x);
    if (throws) middle.register_hook([](const Tensor&) -> Tensor { throw rig::Error("broken"); });
    return own.through(2, own.through(1, middle));
  });
  for (const bool by_wrapper : {true, false}) {
    auto run = sharded_trainee(make(), {}, {.block_bytes = 600});
    throws = true;
    EXPECT_EQ(error_of([&] { run.model(rows_of_step(5)).sum().backward(); }), "broken");
    throws = false;
    by_wrapper ? run.optimizer.zero_grad() : run.net->zero_grad();
    auto replicated = replicated_trainee(make());
    const auto step = [](auto& any) {
      any.model(rows_of_step(0)).sum().backward();
      any.optimizer.step();
    };
    step(run);
    step(replicated);
    EXPECT_TRUE(same_whole_state(run.net, replicated.net, 1e-5));
  }
}

TEST(ShardedBranches, JoinIsRefused) {
  auto run = sharded_trainee(make_mlp(0));
  EXPECT_THAT(error_of([&] { rig::join(run.optimizer, [&] { run.step(0); }); }),
              HasSubstr("cannot run in join()"));
}

}  // namespace
