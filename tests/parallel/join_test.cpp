#include "tests/support/ranks.h"

namespace {

TEST(Join, LetsRanksWithMoreBatchesFinish) {
  const rig::World world;
  const auto make = [] {
    here::manual_seed(0);
    return here::placed(
        nn::Sequential(nn::Linear(8, 4), nn::Tanh(), nn::BatchNorm1d(4), nn::Linear(4, 2)));
  };
  auto reference = make();
  const Tensor x = here::randn({world.size(), world.size(), 3, 8});  // Step, rank, row.
  torch::optim::AdamW reference_adamw(reference->parameters(), 0.01);
  for (int step = 0; step < world.size(); ++step) {
    reference_adamw.zero_grad();
    (reference->forward(x[step].slice(0, step).flatten(0, 1)).sin().sum() / world.size())
        .backward();
    reference_adamw.step();
  }
  for (const std::string mode : {"alone", "stepping", "sharded"}) {
    auto net = make();
    const auto model = rig::make_ddp(net, {.bucket_bytes = 8});
    torch::optim::AdamW adamw(net->parameters(), 0.01);
    rig::Optimizer optimizer(adamw, {.sharded = mode == "sharded"});
    const auto loop = [&] {
      for (int step = 0; step <= world.rank(); ++step) {
        optimizer.zero_grad();
        model(x[step][world.rank()]).sin().sum().backward();
        optimizer.step();
      }
    };
    rig::join(loop, mode == "alone" ? std::function<void()>() : [&] { optimizer.step(); });
    EXPECT_TRUE(same_state(net, reference, 1e-4)) << mode;
  }
}

// Rank r has r + 1 batches. Adam's moments show a step too many or too few on any rank.
TEST(Join, StepsOnceForTwoModelsInOneBackward) {
  const rig::World world;
  for (const bool wrapped : {false, true}) {
    here::manual_seed(0);
    auto encoder = here::placed(nn::Linear(8, 4));
    auto decoder = here::placed(nn::Linear(4, 2));
    const auto encode = rig::make_ddp(encoder);
    const auto decode = rig::make_ddp(decoder);
    torch::optim::Adam adam({encoder->weight, decoder->weight});
    rig::Optimizer optimizer(adam);
    int steps = 0;
    const auto step = [&] {
      wrapped ? optimizer.step() : static_cast<void>(adam.step());
      ++steps;
    };
    const auto loop = [&] {
      for (int batch = 0; batch <= world.rank(); ++batch) {
        wrapped ? optimizer.zero_grad() : adam.zero_grad();
        decode(encode(here::randn({3, 8}))).sin().sum().backward();
        step();
      }
    };
    wrapped ? rig::join(optimizer, loop, step) : rig::join(loop, step);
    EXPECT_EQ(steps, world.size());
    const auto& state = *adam.state().at(decoder->weight.unsafeGetTensorImpl());
    EXPECT_TRUE(
        same_on_all_ranks(dynamic_cast<const torch::optim::AdamParamState&>(state).exp_avg()));
  }
}

// Two batches make a step, and rank 0 has none, and the middle ranks end within a step.
TEST(Join, FollowsAccumulationWithoutNoSyncAndLossScaling) {
  const rig::World world;
  const auto batches_of = [&](int rank) {
    return rank == 0 ? 0 : (2 * rank) + (rank + 1 == world.size() ? 2 : 1);
  };
  auto reference = make_mlp(0);
  const Tensor x = here::randn({2 * world.size(), world.size(), 3, 8});  // Batch, rank, row.
  torch::optim::SGD reference_sgd(reference->parameters(),
                                  torch::optim::SGDOptions(0.01).momentum(0.9));
  for (int batch = 0; batch < x.size(0); ++batch) {
    for (int rank = 0; rank < world.size(); ++rank) {
      if (batch < batches_of(rank))
        (reference->forward(x[batch][rank]).sin().sum() / world.size()).backward();
    }
    if (batch % 2 == 0) continue;
    reference_sgd.step();
    reference_sgd.zero_grad();
  }
  for (const bool sharded : {false, true}) {
    auto net = make_mlp(0);
    const auto model = rig::make_ddp(net);
    torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
    rig::Optimizer optimizer(sgd, {.precision = rig::Precision::Float16, .sharded = sharded});
    rig::join(optimizer, [&] {
      // A pass that is thrown away must leave nothing on the rank that has no batches.
      if (world.rank() > 0) optimizer.scale_loss(model(x[0][0]).sum()).backward();
      optimizer.zero_grad();
      for (int batch = 0; batch < batches_of(world.rank()); ++batch) {
        optimizer.scale_loss(model(x[batch][world.rank()]).sin().sum()).backward();
        if (batch % 2 == 0) continue;
        optimizer.step();
        optimizer.zero_grad();
      }
    });
    EXPECT_TRUE(same_state(net, reference, 1e-4)) << sharded;
  }
}

TEST(Join, RefusesRanksThatStepAfterDifferentPasses) {
  const rig::World world;
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net);
  torch::optim::SGD sgd(net->parameters(), 0.01);
  rig::Optimizer optimizer(sgd);
  const auto loop = [&] {
    for (int pass = 0; pass < (world.rank() == 0 ? 1 : 2); ++pass)
      model(here::ones({1, 8})).sum().backward();
    optimizer.step();
  };
  EXPECT_THAT([&] { rig::join(optimizer, loop); },
              testing::ThrowsMessage<rig::Error>(testing::HasSubstr("step after the same passes")));
}

}  // namespace
