#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tests/support/ranks.h"

namespace {

using rig::Reduce;

TEST(Collectives, ReduceEveryDtypeAndSize) {
  const rig::World world;
  for (const auto dtype : {torch::kFloat, torch::kDouble, torch::kBFloat16, torch::kHalf,
                           torch::kLong, torch::kShort}) {
    for (const int64_t size : {0, 1, 9001, 300'017}) {
      here::manual_seed(size);
      const Tensor all = (12 * here::randint(-4, 5, {world.size(), size})).to(dtype);
      const auto reduce = [&](Reduce op) {
        return world.all_reduce(all[world.rank()].clone(), op);
      };
      EXPECT_TRUE(same(reduce(Reduce::Sum), all.sum(0, false, dtype)));
      EXPECT_TRUE(same(reduce(Reduce::Min), all.amin(0)));
      EXPECT_TRUE(same(reduce(Reduce::Max), all.amax(0)));
      if (all.is_floating_point()) {
        EXPECT_TRUE(same(reduce(Reduce::Mean), all.mean(0)));
      }
    }
  }
  EXPECT_TRUE(same(world.all_reduce(here::tensor({world.rank() == 1, true}), Reduce::Min),
                   here::tensor({false, true})));
  EXPECT_THAT(error_of([&] { world.all_reduce(here::ones(1, torch::kLong), Reduce::Mean); }),
              HasSubstr("int64"));
}

TEST(Collectives, WorkOnStridedTensorsWhoseLayoutsDiffer) {
  const rig::World world;
  const Tensor values = here::arange(300'000.0).view({600, 500});
  const Tensor own = world.rank() == 0 ? values.clone() : values.t().contiguous().t();
  EXPECT_TRUE(same(world.all_reduce(own), values * world.size()));
  own.add_(world.rank());
  EXPECT_TRUE(
      same(world.broadcast(own, world.size() - 1), values * world.size() + world.size() - 1));
  EXPECT_THAT(error_of([&] { world.broadcast(own, world.size()); }), HasSubstr("root"));
}

TEST(Collectives, GatherUnevenAndEmptyLengths) {
  const rig::World world;
  const auto part = [](int rank) { return here::arange(rank * 100'000).view({rank, 100'000}); };
  const auto parts = world.gather(part(world.rank()));
  for (int rank = 0; rank < world.size(); ++rank) EXPECT_TRUE(same(parts.at(rank), part(rank)));
  EXPECT_THAT(error_of([&] { world.concatenate(here::ones({1, 1 + world.rank()})); }),
              HasSubstr("[1, 2]"));
}

TEST(Collectives, GradientsAreThoseOfTheSumOfAllLosses) {
  const rig::World world;
  const double weights = world.size() * (world.size() + 1) / 2.0;
  const Tensor x = here::full({2, world.rank() + 1}, 3.0).requires_grad_();
  const Tensor joined = world.concatenate(x, -1);
  const Tensor places = here::arange(weights);
  (joined * places * (world.rank() + 1)).sum().backward();
  const int start = world.rank() * (world.rank() + 1) / 2;
  EXPECT_TRUE(close(x.grad()[0], weights * places.narrow(0, start, world.rank() + 1)));

  const Tensor y = here::ones(1).requires_grad_();
  ((world.sum(y) + world.mean(y)) * (world.rank() + 1)).backward();
  EXPECT_TRUE(close(y.grad(), here::full(1, weights + (weights / world.size()))));
}

TEST(Collectives, TheProcessGroupIsC10ds) {
  const rig::World world;
  std::vector<Tensor> tensors{here::ones(2)};
  world.process_group()->allreduce(tensors)->wait();
  EXPECT_TRUE(same(tensors[0], here::ones(2) * world.size()));
}

TEST(Ranks, ShareADrawnSeedAndMayHaveTheirOwnStreams) {
  const rig::World world;
  EXPECT_TRUE(same_on_all_ranks(here::tensor(rig::improve_reproducibility())));
  rig::improve_reproducibility(3, {.per_rank = true});
  EXPECT_EQ(std::get<0>(at::_unique(world.concatenate(here::rand(1)))).numel(), world.size());
  const Warnings warnings;
  rig::rank_zero_warn("once");
  EXPECT_EQ(warnings.seen.size(), world.rank() == 0 ? 1 : 0);
}

TEST(Ranks, TakeEqualStepsInTrainingAndEachSampleOnceInEvaluation) {
  const rig::World world;
  rig::improve_reproducibility(42 + world.rank());  // The order must still be one for all.
  for (const int64_t samples : {1, 12, 13, 25}) {
    for (const bool evaluation : {false, true}) {
      std::vector<Tensor> batches{here::empty(0, torch::kLong)};
      rig::Metrics metrics;
      for (auto& batch :
           rig::make_loader(here::arange(samples),
                            {.batch_size = 3, .shuffle = true, .evaluation = evaluation})) {
        batches.push_back(batch);
        metrics.add("index", batch.to(torch::kDouble).mean(), batch.size(0));
      }
      const Tensor counts = world.concatenate(torch::cat(batches)).bincount({}, samples);
      if (evaluation) {
        EXPECT_TRUE(same(counts, here::ones(samples, torch::kLong)));
        EXPECT_NEAR(metrics.reduce().at("index"), static_cast<double>(samples - 1) / 2, 1e-12);
      } else {
        EXPECT_TRUE(same_on_all_ranks(here::tensor(std::ssize(batches))));
        EXPECT_GE(counts.min().item<int64_t>(), 1);
        EXPECT_LT(counts.sum().item<int64_t>(), samples + world.size());
      }
    }
  }
}

}  // namespace
