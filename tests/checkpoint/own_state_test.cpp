#include "tests/support/ranks.h"

namespace {

std::string folder_of_rank_zero(const TempFolder& own) {
  std::string folder = own / "run";
  rig::World().broadcast(torch::from_blob(folder.data(), {std::ssize(folder)}, torch::kByte));
  return folder;
}

TEST(OwnState, EachRankGetsItsOwnBuffersAndUnwrappedModelBack) {
  const rig::World world;
  const TempFolder own;
  const std::string folder = folder_of_rank_zero(own);
  const auto run = [&](bool resumes) {
    here::manual_seed(world.rank() + (resumes ? 100 : 0));
    auto net = here::placed(nn::Sequential(nn::Linear(2, 2), nn::BatchNorm1d(2)));
    const auto model = rig::make_ddp(net, {.sync_batch_norm = false, .broadcast_buffers = false});
    auto critic = here::placed(nn::Linear(2, 1));
    torch::optim::Adam adam(critic->parameters(), 0.1);
    const auto step = [&] {
      adam.zero_grad();
      critic(model(here::randn({4, 2}) + world.rank()).detach()).square().sum().backward();
      adam.step();
    };
    rig::Checkpoints checkpoints(folder, net, critic, adam);
    if (!checkpoints.resume()) {
      step();
      checkpoints.save();
    }
    step();
    return torch::cat({net->buffers()[0], critic->weight.detach()[0]});
  };
  const Tensor unbroken = run(false);
  EXPECT_TRUE(same(run(true), unbroken));
  EXPECT_FALSE(same_on_all_ranks(unbroken));
  world.barrier();
}

TEST(OwnState, AFailureOnOneRankFailsASaveOrAResumeOnAll) {
  const rig::World world;
  for (const int faulty : {0, 1}) {
    const TempFolder own;
    auto net = make_mlp(0);
    bool is_broken = world.rank() == faulty;
    rig::Checkpoints checkpoints(folder_of_rank_zero(own), net);
    checkpoints.track(
        "x", [&] { return is_broken ? c10::IValue(at::Device(at::kMeta)) : c10::IValue(1); },
        [&](const c10::IValue& value) {
          if (world.rank() == faulty && value.isInt()) throw std::domain_error("not that");
        });
    EXPECT_THAT(error_of([&] { checkpoints.save(); }), HasSubstr("cannot be saved"));
    is_broken = false;
    checkpoints.save();
    is_broken = true;
    rig::load_state_dict(net, rig::state_dict(make_mlp(1)));
    EXPECT_THAT(error_of([&] { checkpoints.resume(); }), HasSubstr("not that"));
    EXPECT_TRUE(same_state(net, make_mlp(1)));
    world.barrier();
  }
}

}  // namespace
