#include "tests/data/streams.h"
#include "tests/support/ranks.h"

namespace streams {

Tensor of_all_ranks(const Tensor& own) {
  return torch::cat(rig::World().gather(own)).cpu();
}

TEST(SharedData, AStreamIsDealtOutAndEndsInStep) {
  const rig::World world;
  for (const int64_t length : {1, 23, 24}) {
    const auto make = [&](bool evaluation) {
      return rig::make_stream_loader(opener(Counter{length}),
                                     {.batch_size = 2, .evaluation = evaluation},
                                     {.shuffle_buffer = 5});
    };
    const Tensor own = taken(make(false));
    EXPECT_EQ(own.numel(), (length + world.size() - 1) / world.size());
    EXPECT_TRUE(same(std::get<0>(at::_unique(whole(of_all_ranks(own)))), torch::arange(length)));
    EXPECT_TRUE(same(sorted(of_all_ranks(taken(make(true)))), torch::arange(length)));
  }
}

TEST(SharedData, AStreamResumesOnAnotherNumberOfRanks) {
  const auto make = [](bool shard) {
    return rig::make_stream_loader(opener(SavedCounter{{40}}),
                                   {.batch_size = 2, .shard = shard, .seed = 4},
                                   {.shuffle_buffer = 6});
  };
  auto shared = make(true);
  const Tensor before = of_all_ranks(taken(shared, 3));
  auto alone = make(false);
  alone.load_state_dict(shared.state_dict());
  EXPECT_TRUE(same(sorted(torch::cat({before, taken(alone)})), torch::arange(40)));
}

TEST(SharedData, StreamsOfEachRankEndWithTheShortest) {
  const rig::World world;
  const auto make = [](bool shard) {
    const auto open = [](const rig::StreamShard& part) {
      return SavedCounter{{.end = (100 * part.rank) + 6 + (4 * part.rank), .at = 100 * part.rank}};
    };
    return rig::make_stream_loader(open, {.batch_size = 2, .shard = shard}, {.per_rank = true});
  };
  auto loader = make(true);
  const Tensor first = taken(loader, 1);
  auto resumed = make(true);
  resumed.load_state_dict(loader.state_dict());
  EXPECT_TRUE(
      same(whole(torch::cat({first, taken(resumed)})), torch::arange(6) + (100 * world.rank())));

  const Warnings warnings;
  auto alone = make(false);
  alone.load_state_dict(loader.state_dict());
  EXPECT_EQ(warnings.seen.size(), world.rank() == 0 ? 1 : 0);
  EXPECT_TRUE(same(whole(taken(alone)), torch::arange(6)));
}

TEST(SharedData, ASamplersBatchesAreDealtOut) {
  const rig::World world;
  const auto length = [](size_t i) { return static_cast<int64_t>(1 + (i % 7)); };
  const auto make = [&](bool evaluation) {
    return rig::make_loader(torch::arange(61.0, torch::kDouble),
                            {.shuffle = true,
                             .evaluation = evaluation,
                             .seed = world.rank(),
                             .sampler = rig::length_sampler(length, 20)});
  };
  auto loader = make(false);
  EXPECT_TRUE(same_on_all_ranks(torch::tensor(loader.size())));
  EXPECT_TRUE(
      same(std::get<0>(at::_unique(whole(of_all_ranks(taken(loader))))), torch::arange(61)));
  EXPECT_TRUE(same(sorted(of_all_ranks(taken(make(true)))), torch::arange(61)));
}

TEST(SharedData, RanksThatDisagreeOnAnEpochAreTold) {
  const auto rank = static_cast<size_t>(rig::World().rank());
  const auto own_choice = [=](const rig::Epoch&) { return rig::Sampler::Order(8, rank); };
  EXPECT_THAT(error_of([&] { rig::make_loader(torch::ones(9), {.sampler = own_choice}).begin(); }),
              HasSubstr("different samples"));
  EXPECT_THAT(error_of([&] {
                rig::make_loader(torch::ones(9 + rig::World().rank()), {.grows = true}).begin();
              }),
              HasSubstr("9 and 10 samples"));
}

}  // namespace streams
