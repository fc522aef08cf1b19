// Named parts, the choice among a run's checkpoints, and storing less.

#include "tests/support/support.h"

namespace {

std::vector<int64_t> checkpoint_numbers(const std::filesystem::path& run) {
  std::vector<int64_t> numbers;
  for (const auto& info : rig::list_checkpoints(run)) numbers.push_back(info.number);
  return numbers;
}

TEST(Checkpoints, MatchPartsByNameInAnyOrderAndTakeNewOnes) {
  const TempFolder folder;
  auto actor = make_mlp(0);
  auto critic = make_mlp(1);
  {
    rig::Checkpoints checkpoints(folder / "run");
    checkpoints.add("actor", actor);
    checkpoints.add("critic", critic);
    for (const char* name : {"", "a/b", "state", "rank-0"})
      EXPECT_THAT(error_of([&] { checkpoints.add(name, actor); }), HasSubstr("cannot be named"));
    EXPECT_THAT(error_of([&] { checkpoints.add("Actor", critic); }), HasSubstr("already"));
    checkpoints.save();
  }
  actor = make_mlp(2);
  critic = make_mlp(3);
  auto added = make_mlp(4);
  rig::Ema ema(actor, 0.9);
  const auto error_with = [&](const char* name, auto& part) {
    rig::Checkpoints checkpoints(folder / "run");
    checkpoints.add("actor", actor);
    checkpoints.add(name, part);
    return error_of([&] { checkpoints.resume(); });
  };
  EXPECT_THAT(error_with("renamed", critic), HasSubstr("but has \"critic\""));
  EXPECT_THAT(error_with("critic", ema), HasSubstr("of the kind"));
  EXPECT_TRUE(same_state(actor, make_mlp(2)));

  rig::Checkpoints checkpoints(folder / "run");
  checkpoints.add("critic", critic);
  checkpoints.add("added", added);
  checkpoints.add("average", ema);
  checkpoints.add("actor", actor);
  const Warnings warnings;
  EXPECT_TRUE(checkpoints.resume());
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("\"added\""), HasSubstr("\"average\"")));
  EXPECT_TRUE(same_state(actor, make_mlp(0)));
  EXPECT_TRUE(same_state(critic, make_mlp(1)));
  EXPECT_TRUE(same_state(added, make_mlp(4)));
  EXPECT_TRUE(same_state(ema.averages(), make_mlp(0)));
}

TEST(Checkpoints, KeepTheBestBesideTheNewestAcrossJobs) {
  for (const bool higher : {false, true}) {
    const TempFolder folder;
    const rig::CheckpointOptions options{
        .keep = 1,
        .background = higher,
        .best = {.metric = "score", .higher_is_better = higher, .keep = 2}};
    const auto best_number = [](rig::Checkpoints& checkpoints) {
      return checkpoints.best().value_or(rig::CheckpointInfo()).number;
    };
    std::vector<int64_t> bests;
    for (const double loss : {double{NAN}, 5.0, 1.0, 4.0, 1.0, 2.0}) {
      rig::Checkpoints checkpoints(folder / "run", options);
      checkpoints.resume();
      checkpoints.save({{"score", higher ? -loss : loss}});
      bests.push_back(best_number(checkpoints));
    }
    EXPECT_THAT(bests, ElementsAre(0, 2, 3, 3, 3, 3));
    rig::Checkpoints checkpoints(folder / "run", options);
    checkpoints.resume();
    checkpoints.save();
    checkpoints.wait();
    EXPECT_THAT(checkpoint_numbers(folder / "run"), ElementsAre(3, 5, 7));

    std::filesystem::resize_file(folder / "run/checkpoint-000003/state.json", 1);
    const Warnings warnings;
    EXPECT_EQ(best_number(checkpoints), 5);
    EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("damaged")));
  }
}

TEST(Checkpoints, AreListedWithTheirPartsMetricsSizesAndProblems) {
  const TempFolder folder;
  auto net = make_mlp(0);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Checkpoints checkpoints(folder / "run", sgd, net);
  const std::map<std::string, double> metrics{{"loss", 0.1}, {"perplexity", INFINITY}};
  checkpoints.save(metrics);
  checkpoints.save();
  EXPECT_THAT(error_of([&] { return checkpoints.best(); }), HasSubstr("needs a metric"));
  std::filesystem::resize_file(folder / "run/checkpoint-000002/model.safetensors", 9);

  const auto all = rig::list_checkpoints(folder / "run");
  ASSERT_EQ(all.size(), 2);
  uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(all[0].path))
    bytes += file.path().filename() == "manifest.json" ? 0 : file.file_size();
  EXPECT_EQ(all[0].path, folder / "run/checkpoint-000001");
  EXPECT_EQ(std::tuple(all[0].version, all[0].ranks, all[0].bytes),
            std::tuple(2, 1, static_cast<int64_t>(bytes)));
  EXPECT_THAT(all[0].parts, ElementsAre("model", "optimizer"));
  EXPECT_EQ(all[0].metrics, metrics);
  EXPECT_THAT(all[0].problem, IsEmpty());
  EXPECT_THAT(all[1].problem, HasSubstr("model.safetensors"));
}

TEST(Checkpoints, GoBackToAChosenOneOrTakeOnlyItsWeights) {
  const TempFolder folder;
  auto net = make_mlp(0);
  rig::Ema ema(net, 0);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  int step = 0;
  rig::Checkpoints checkpoints(folder / "run", {.keep = 0}, net, ema, sgd);
  checkpoints.track("step", step);
  // The average is one step behind the weights.
  for (step = 1; step <= 3; ++step) {
    ema.update();
    rig::load_state_dict(net, rig::state_dict(make_mlp(step)));
    sgd.param_groups()[0].options().set_lr(step);
    checkpoints.save();
  }
  const auto expect_state = [&](int of_weights, double rate, int of_step) {
    EXPECT_TRUE(same_state(net, make_mlp(of_weights)));
    EXPECT_TRUE(same_state(ema.averages(), make_mlp(of_weights - 1)));
    EXPECT_EQ(std::tuple(sgd.param_groups()[0].options().get_lr(), step),
              std::tuple(rate, of_step));
  };
  here::manual_seed(9);
  checkpoints.load_weights(folder / "run/checkpoint-000002");
  const Tensor drawn = here::randn(3);
  here::manual_seed(9);
  EXPECT_TRUE(same(drawn, here::randn(3)));
  expect_state(2, 3, 4);

  checkpoints.resume_from(folder / "run/checkpoint-000001");
  expect_state(1, 1, 1);
  checkpoints.save();
  checkpoints.resume_from(folder / "run/checkpoint-000003");
  expect_state(3, 3, 3);
  checkpoints.resume();
  expect_state(1, 1, 1);
  EXPECT_THAT(checkpoint_numbers(folder / "run"), ElementsAre(1, 2, 3, 4));

  auto other = make_mlp(7);
  rig::Checkpoints(folder / "other", other).load_weights(folder / "run/checkpoint-000002");
  EXPECT_TRUE(same_state(other, make_mlp(2)));

  std::filesystem::resize_file(folder / "run/checkpoint-000002/rank-0.json", 1);
  EXPECT_THAT(error_of([&] { checkpoints.resume_from(folder / "run/checkpoint-000002"); }),
              HasSubstr("checksum"));
  EXPECT_THAT(error_of([&] { checkpoints.load_weights(folder / "run"); }),
              HasSubstr("not a checkpoint"));
  expect_state(1, 1, 1);
}

// The base has 1 MB. The target is frozen too, but the program writes to it.
struct Adapted : Bag {
  explicit Adapted(uint64_t seed) {
    here::manual_seed(seed);
    parameter("tied", parameter("base", here::randn({512, 512}), false), false);
    target = parameter("target", here::randn({128, 128}), false);
    adapter = parameter("adapter", here::randn(8));
    register_buffer("mean", here::randn(8));
  }
  void change() const {
    target.variable_data().add_(1);  // No version counts this.
    adapter.detach().add_(1);
  }
  Tensor target;
  Tensor adapter;
};

std::filesystem::path largest_file_in(const std::filesystem::path& checkpoint) {
  std::map<uintmax_t, std::filesystem::path> files;
  for (const auto& file : std::filesystem::directory_iterator(checkpoint))
    files[file.file_size()] = file.path();
  return files.rbegin()->second;
}

TEST(Checkpoints, StoreUnchangedTensorsOnceAndKeepThemThroughPruning) {
  for (const bool background : {false, true}) {
    const TempFolder folder;
    Adapted net(0);
    rig::Checkpoints checkpoints(
        folder / "run", {.keep = 2, .background = background, .share_unchanged = true}, net);
    for (int step = 0; step < 4; ++step) {
      net.change();
      checkpoints.save();
    }
    checkpoints.wait();
    const auto all = rig::list_checkpoints(folder / "run");
    ASSERT_EQ(all.size(), 2);
    const auto base = largest_file_in(all[1].path);
    EXPECT_TRUE(std::filesystem::equivalent(base, largest_file_in(all[0].path)));
    EXPECT_LT(all[1].bytes, 1'200'000);

    const Adapted expected(0);
    for (int step = 0; step < 2; ++step) expected.change();
    for (const auto& info : all) {
      expected.change();
      Adapted resumed(1);
      rig::Checkpoints(folder / "other", resumed).resume_from(info.path);
      EXPECT_TRUE(same_state(resumed, expected));
      const Adapted loaded(1);
      rig::load(loaded, info.path / "model.safetensors.index.json");
      EXPECT_TRUE(same_state(loaded, expected));
    }

    // Damage to a shared file does not pass on.
    std::fstream(base, std::ios::in | std::ios::out).seekp(5000) << "damage";
    checkpoints.save();
    net.change();
    EXPECT_TRUE(checkpoints.resume());
    EXPECT_TRUE(same_state(net, expected));
  }
}

TEST(Checkpoints, HaveAWholeModelFileByDefault) {
  const TempFolder folder;
  Adapted net(0);
  rig::Checkpoints checkpoints(folder / "run", net);
  checkpoints.save();
  checkpoints.save();
  const Adapted loaded(1);
  rig::load(loaded, folder / "run/checkpoint-000002/model.safetensors");
  EXPECT_TRUE(same_state(loaded, net));
}

TEST(OnlyTrainable, IsSavedAndLoadedWithoutTheRest) {
  const TempFolder folder;
  const Adapted net(0);
  rig::save(net, folder / "adapter.safetensors", {.only = rig::Only::Trainable});
  rig::save(net, folder / "whole.safetensors");
  EXPECT_THAT(rig::load_tensors(folder / "adapter.safetensors").keys(), ElementsAre("adapter"));
  const Adapted expected(1);
  expected.adapter.detach().copy_(net.adapter.detach());
  for (const char* name : {"adapter.safetensors", "whole.safetensors"}) {
    const Adapted loaded(1);
    rig::load(loaded, folder / name, {.only = rig::Only::Trainable});
    EXPECT_TRUE(same_state(loaded, expected)) << name;
  }
  net.target.requires_grad_();
  EXPECT_THAT(error_of([&] {
                return rig::load(net, folder / "adapter.safetensors",
                                 {.only = rig::Only::Trainable});
              }),
              HasSubstr("target"));
  for (const Tensor& parameter : net.parameters()) parameter.requires_grad_(false);
  EXPECT_THAT(error_of([&] { rig::save(net, folder / "none.pt", {.only = rig::Only::Trainable}); }),
              HasSubstr("no trainable parameter"));
}

}  // namespace
