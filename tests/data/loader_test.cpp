#include "tests/support/support.h"

namespace {

struct Augmented : torch::data::datasets::Dataset<Augmented> {
  torch::data::Example<> get(size_t index) override {
    if (index == broken) throw std::out_of_range("bad sample");
    const auto own = static_cast<double>(rig::random_engine()() % 100);
    return {torch::dropout(torch::rand(4), 0.5, true) + torch::randperm(4) +
                torch::randint(9, {4}) + own,
            torch::tensor(static_cast<int64_t>(index))};
  }
  std::optional<size_t> size() const override { return 23; }
  size_t broken = 99;
};

template <typename Loader>
Tensor one_epoch(Loader&& loader) {
  std::vector<Tensor> rows;
  for (auto& batch : loader) rows.push_back(torch::cat({batch.target.unsqueeze(1), batch.data}, 1));
  return torch::cat(rows);
}

TEST(Loader, OrderAndAugmentationDoNotDependOnWorkers) {
  rig::improve_reproducibility(1);
  const Tensor untouched = rig::get_random_state().cpu;
  const auto with = [](int workers) {
    return rig::make_loader(Augmented(), {.batch_size = 4, .shuffle = true, .workers = workers});
  };
  const Tensor expected = one_epoch(with(0));
  EXPECT_TRUE(same(std::get<0>(expected.select(1, 0).sort()), torch::arange(23.0)));
  for (const int workers : {1, 3}) EXPECT_TRUE(same(one_epoch(with(workers)), expected));
  const auto stacked = Augmented().map(torch::data::transforms::Stack<>());
  EXPECT_TRUE(
      same(one_epoch(rig::make_loader(stacked, {.batch_size = 4, .shuffle = true})), expected));
  EXPECT_TRUE(same(rig::get_random_state().cpu, untouched));

  const rig::DebugEnabled debug;
  auto loader = with(3);
  const size_t threads = thread_count();
  EXPECT_TRUE(same(loader.begin()->target, expected.slice(0, 0, 4).select(1, 0).to(torch::kLong)));
  EXPECT_LE(thread_count(), threads);
}

TEST(Loader, EachEpochAndSeedHasItsOwnOrder) {
  rig::improve_reproducibility(1);
  auto loader = rig::make_loader(Augmented(), {.batch_size = 4, .shuffle = true});
  const Tensor first = one_epoch(loader).select(1, 0);
  EXPECT_EQ(loader.epoch(), 1);
  EXPECT_FALSE(same(one_epoch(loader).select(1, 0), first));
  rig::improve_reproducibility(2);
  EXPECT_FALSE(same(
      one_epoch(rig::make_loader(Augmented(), {.batch_size = 4, .shuffle = true})).select(1, 0),
      first));
}

TEST(Loader, GoesOnAfterABreakAndCanDropTheLastBatch) {
  auto loader = rig::make_loader(torch::arange(10), {.batch_size = 3, .drop_last = true});
  EXPECT_EQ(loader.size(), 3);
  EXPECT_TRUE(same(*loader.begin(), torch::arange(3)));
  std::vector<Tensor> rest;
  for (auto& batch : loader) rest.push_back(batch);
  EXPECT_TRUE(same(torch::cat(rest), torch::arange(3, 9)));
}

TEST(Loader, ErrorsReachTheCaller) {
  Augmented dataset;
  dataset.broken = 9;
  EXPECT_THROW(one_epoch(rig::make_loader(dataset, {.batch_size = 2, .workers = 2})),
               std::out_of_range);
  EXPECT_THAT(error_of([] { rig::make_loader(torch::ones(3), torch::ones(4)); }),
              HasSubstr("3 and 4 rows"));
  EXPECT_THAT(error_of([] { rig::make_loader(torch::ones(3), {.batch_size = 0}); }),
              HasSubstr("batch_size"));
  EXPECT_THAT(error_of([] { rig::make_loader(torch::ones(0)); }), HasSubstr("0 samples"));
}

}  // namespace
