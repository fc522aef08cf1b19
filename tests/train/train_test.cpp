#include <thread>

#include "tests/support.h"

namespace {

std::vector<double> draw_from_all() {
  return {torch::rand(1).item<double>(), static_cast<double>(std::rand()),
          static_cast<double>(rig::random_engine()())};
}

TEST(Seeds, SeedEveryGeneratorAndCanBePreserved) {
  const int64_t seed = rig::improve_reproducibility();
  const auto first = draw_from_all();
  const auto second = draw_from_all();
  EXPECT_EQ(rig::improve_reproducibility(seed), seed);
  for (int i = 0; i < 3; ++i) {
    const rig::PreserveRandomState scope;
    EXPECT_EQ(draw_from_all(), first);
  }
  EXPECT_EQ(draw_from_all(), first);
  EXPECT_EQ(draw_from_all(), second);
  EXPECT_NE(rig::improve_reproducibility(), seed);
  EXPECT_TRUE(at::globalContext().deterministicCuDNN() && !at::globalContext().benchmarkCuDNN());
}

TEST(Seeds, OutOfRangeIsAnErrorThatGivesTheRange) {
  EXPECT_EQ(rig::improve_reproducibility(4294966271, {.deterministic = true}), 4294966271);
  EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
  at::globalContext().setDeterministicAlgorithms(false, false);
  for (const int64_t seed : {int64_t{-1}, int64_t{4294966272}}) {
    EXPECT_THAT(error_of([&] { rig::improve_reproducibility(seed); }),
                HasSubstr("0 to 4294966271"));
  }
}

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

TEST(Checkpoints, RestoreValuesOfEveryKindAndAPlateauScheduler) {
  const TempFolder folder;
  const auto run = [&](bool resumes) {
    auto net = make_mlp(resumes ? 1 : 0);
    torch::optim::SGD sgd(net->parameters(), 1.0);
    torch::optim::ReduceLROnPlateauScheduler plateau(
        sgd, torch::optim::ReduceLROnPlateauScheduler::min, 0.5, 1);
    rig::Checkpoints checkpoints(folder / "run", {.background = true}, net, sgd, plateau);
    double best = resumes ? 0 : -INFINITY;
    std::string note = resumes ? "" : "naïve \"text\"";
    std::vector<int> history(resumes ? 0 : 3, 7);
    Tensor average = resumes ? Tensor() : torch::ones(2);
    checkpoints.track("best", best);
    checkpoints.track("note", note);
    checkpoints.track("history", history);
    checkpoints.track("average", average);
    EXPECT_EQ(checkpoints.resume(), resumes);
    plateau.step(1);
    if (!resumes) {
      plateau.step(1);
      checkpoints.save();
      net->parameters()[0].detach().zero_();  // Too late to get into the checkpoint.
      return;
    }
    EXPECT_EQ(sgd.param_groups()[0].options().get_lr(), 0.5);
    EXPECT_TRUE(same_state(net, make_mlp(0)));
    EXPECT_EQ(std::tuple(best, note, history),
              std::tuple(-double{INFINITY}, "naïve \"text\"", std::vector{7, 7, 7}));
    EXPECT_TRUE(same(average, torch::ones(2)));
  };
  run(false);
  run(true);
}

TEST(Checkpoints, ABackgroundFailureReachesTheCallerAndDebugModeStartsNoThread) {
  const TempFolder folder;
  auto net = make_mlp(0);
  rig::Checkpoints checkpoints(folder / "run", {.background = true}, net);
  {
    const rig::DebugEnabled debug;
    checkpoints.save();
    EXPECT_TRUE(std::filesystem::exists(folder / "run/checkpoint-000001/model.safetensors"));
  }
  std::filesystem::remove_all(folder / "run");
  std::ofstream(folder / "run") << "in the way";
  checkpoints.save();
  EXPECT_THAT(error_of([&] { checkpoints.wait(); }), HasSubstr("Not a directory"));
}

}  // namespace
