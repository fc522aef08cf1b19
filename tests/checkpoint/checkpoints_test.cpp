#include <csignal>

#include "tests/support/support.h"

namespace {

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
    Tensor average = resumes ? Tensor() : here::ones(2);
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
    EXPECT_TRUE(same(average, here::ones(2)));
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

TEST(Checkpoints, AnyNumberCatchSigtermAndEndInAnyOrder) {
  const TempFolder folder;
  static volatile std::sig_atomic_t reached_the_program = 0;
  const auto before = std::signal(SIGTERM, [](int) { reached_the_program = 1; });
  const auto phase = [&](const char* name) {
    return std::make_unique<rig::Checkpoints>(folder / name,
                                              rig::CheckpointOptions{.save_on_sigterm = true});
  };
  auto first = phase("a");
  first = phase("b");
  EXPECT_FALSE(first->save_if_terminated());
  std::raise(SIGTERM);
  first.reset();
  first = phase("c");
  auto second = phase("d");
  EXPECT_TRUE(first->save_if_terminated());
  EXPECT_TRUE(second->save_if_terminated());
  first.reset();
  second.reset();
  EXPECT_FALSE(phase("e")->save_if_terminated());
  EXPECT_EQ(+reached_the_program, 0);
  std::raise(SIGTERM);
  EXPECT_EQ(+reached_the_program, 1);
  std::signal(SIGTERM, before);
}

TEST(Checkpoints, RefuseAStockOptimizerWhoseStateAResumeWouldRound) {
  const TempFolder folder;
  auto net = make_mlp(0);
  rig::move_to(net, torch::kBFloat16);
  torch::optim::AdamW adamw(net->parameters());
  rig::Optimizer optimizer(adamw, {.master_weights = true});
  net->forward(here::ones({1, 8}).to(torch::kBFloat16)).sum().backward();
  optimizer.step();
  EXPECT_THAT(error_of([&] { rig::Checkpoints(folder / "run", net, adamw).save(); }),
              HasSubstr("its wrapper"));
}

}  // namespace
