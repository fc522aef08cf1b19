// What a program may do to the weights of a fully sharded model, and what it is told otherwise.

#include <c10/core/StreamGuard.h>

#include "tests/sharding/sharded.h"

namespace {

template <typename Storage = c10::StorageImpl>
bool can_read_common_weights() {
  return rig::World().transport() == "shared memory" &&
           requires(Storage & any)
  {
    any.has_materializer();
  };
}

TEST(ShardedAccess, AWeightThatIsNotThereIsAnErrorWithTheCure) {
  auto run = sharded_trainee(make_mlp(0), {}, {.share_memory = false});
  const Tensor view = run.net->parameters()[0].t();
  run.step(0);
  const auto names_the_cure =
      AllOf(HasSubstr("\"0.weight\" is fully sharded"), HasSubstr("gather()"));
  EXPECT_THAT(error_of<c10::Error>([&] { return view.sum().item<float>(); }), names_the_cure);
  EXPECT_THAT(error_of<c10::Error>([&] { return run.net->forward(rows_of_step(0)); }),
              HasSubstr("is fully sharded"));
  const Tensor sum = run.model.run([&] { return view.sum(); });
  EXPECT_TRUE(close(sum, whole_state(run.net)["0.weight"].sum()));
}

TEST(ShardedAccess, OnOneHostAnyRankReadsTheWeightsThatAllHaveStepped) {
  if (!can_read_common_weights()) GTEST_SKIP() << "it needs shared memory and a recent LibTorch";
  auto replicated = replicated_trainee(make_mlp(0));
  auto sharded = sharded_trainee(make_mlp(0));
  replicated.step(0);
  sharded.step(0);
  EXPECT_TRUE(same_state(sharded.net, replicated.net, 1e-5));
}

TEST(ShardedAccess, AWriteOutsideTheScopeIsAnErrorAndChangesNothing) {
  auto run = sharded_trainee(make_mlp(0));
  const Tensor weight = run.net->parameters()[0];
  const torch::NoGradGuard no_grad;
  const std::vector<std::function<void()>> writes{
      [&] { weight.mul_(2); },
      [&] { weight.data()[1].zero_(); },
      [&] { static_cast<void>(weight.data_ptr<float>()); },
      [&] { run.model.run([&] { weight.t().add_(1); }); },
      [&] {
        run.model.run([&] {
          torch::instance_norm(here::ones({1, 8, 2}), {}, {}, weight[0], weight[1], true, 0.1, 1e-5,
                               false);
        });
      },
      [&] { run.model.run([&] { torch::_foreach_zero_({weight}); }); }};
  for (const auto& write : writes) {
    EXPECT_THAT(error_of<std::exception>(write),
                AllOf(HasSubstr("\"0.weight\" is fully sharded"), HasSubstr("gather()")));
  }
  EXPECT_TRUE(same_whole_state(run.net, make_mlp(0)));
}

TEST(ShardedAccess, TheScopeKeepsRankZerosWritesUnlessItThrows) {
  auto run = sharded_trainee(make_mlp(0));
  auto expected = make_mlp(0);
  const Tensor x = rows_of_step(0);
  run.model(x);  // What this has gathered is out of date below.
  const auto change = [](const nn::Sequential& net) { net->parameters()[2].data().mul_(3); };
  {
    const auto scope = run.model.gather(run.net[2]);
    const auto nested = run.model.gather();
    if (rig::World().rank() == 0) change(run.net);
  }
  change(expected);
  EXPECT_TRUE(close(run.model(x), expected->forward(x)));
  EXPECT_EQ(error_of([&] {
              const auto scope = run.model.gather();
              change(run.net);
              throw rig::Error("stop");
            }),
            "stop");
  EXPECT_TRUE(same_whole_state(run.net, expected));
}

TEST(ShardedAccess, TheScopeSpreadsOnlyTheBuffersThatRankZeroChanged) {
  const int rank = rig::World().rank();
  auto net = make_mlp(0);
  const Tensor loaded = net->register_buffer("loaded", here::zeros(2));
  const Tensor own = net->register_buffer("own", here::zeros(2));
  const auto model = rig::fully_shard(net, {.broadcast_buffers = false});
  own.fill_(rank);
  {
    const auto scope = model.gather();
    if (rank == 0) loaded.fill_(7);
  }
  EXPECT_TRUE(same(loaded, here::full(2, 7.0)));
  EXPECT_TRUE(same(own, here::full(2, 1.0 * rank)));
}

TEST(ShardedAccess, InTheScopeLibTorchsOwnLoadWorks) {
  SKIP_ON_A_DEVICE("the simulated device has no archives");
  const TempFolder folder;
  torch::save(make_mlp(1), folder / "net.pt");
  auto run = sharded_trainee(make_mlp(0));
  {
    const auto scope = run.model.gather();
    torch::load(run.net, folder / "net.pt");
  }
  EXPECT_TRUE(close(run.step(0), replicated_trainee(make_mlp(1)).step(0)));
}

TEST(ShardedAccess, AHookMayBeRegisteredBetweenForwardAndBackward) {
  const auto train = [](auto&& run) {
    run.model(rows_of_step(0)).sum().backward();
    const Tensor loss = run.model(rows_of_step(1)).sum();
    run.net->parameters()[0].register_hook([](const Tensor& term) { return term * 2; });
    loss.backward();
    return run.optimizer.clip_grad_norm(1);
  };
  EXPECT_TRUE(close(train(sharded_trainee(make_mlp(0))), train(replicated_trainee(make_mlp(0)))));
}

TEST(ShardedAccess, ASecondStreamIsRefused) {
  if (here::is_cpu()) GTEST_SKIP() << "it needs a device";
  auto run = sharded_trainee(make_mlp(0));
  const Tensor x = rows_of_step(0);
  run.model(x);
  const c10::impl::VirtualGuardImpl guards(here::device().type());
  const c10::StreamGuard other(guards.getNewStream(here::device()));
  EXPECT_THAT(error_of([&] { return run.model(x); }), HasSubstr("second stream"));
}

TEST(ShardedAccess, InTheScopeOneRankMayRunAndSaveTheModuleAlone) {
  const TempFolder folder;
  auto run = sharded_trainee(make_mlp(0));
  const Tensor loss = run.model(rows_of_step(0)).sum();
  {
    const auto scope = run.model.gather();
    EXPECT_THAT(error_of([&] { run.optimizer.step(); }), HasSubstr("End the scope of gather()"));
    if (rig::World().rank() == 1) {
      const Tensor x = rows_of_step(1);
      EXPECT_TRUE(same(run.model(x), make_mlp(0)->forward(x)));
      rig::save(run.net, folder / "alone.pt");
      EXPECT_EQ(rig::load_tensors(folder / "alone.pt").size(), 4);
    }
  }
  loss.backward();  // Nothing was written, so the graph is still good.
}

TEST(ShardedAccess, BackwardThroughWeightsThatHaveBeenSteppedIsAnError) {
  auto run = sharded_trainee(make_mlp(0));
  const Tensor loss = run.model(rows_of_step(0)).sum();
  run.step(1);
  EXPECT_THAT(error_of([&] { loss.backward(); }),
              HasSubstr("\"2.weight\" has changed since the forward pass"));
}

TEST(ShardedAccess, AStockOptimizerIsRefusedBeforeItChangesAWeight) {
  auto run = sharded_trainee(make_mlp(0));
  run.model(rows_of_step(0)).sum().backward();
  const auto all = run.net->parameters();
  const auto names_the_cure = AllOf(HasSubstr("stock optimizer"), HasSubstr("rig::Optimizer"));
  EXPECT_THAT(error_of<std::exception>([&] { run.adamw.step(); }), names_the_cure);
  EXPECT_THAT(error_of<std::exception>([&] { torch::optim::SGD(all, 0.1).step(); }),
              names_the_cure);
  EXPECT_THAT(error_of<std::exception>([&] { nn::utils::clip_grad_norm_(all, 1); }),
              names_the_cure);
  torch::optim::LBFGS lbfgs(all);
  EXPECT_THAT(error_of([&] { rig::Optimizer wrapper(lbfgs); }),
              HasSubstr("LBFGS cannot step a fully sharded model"));
  EXPECT_TRUE(same_whole_state(run.net, make_mlp(0)));
}

TEST(ShardedAccess, WhatWasMadeForTheWholeModuleIsRefused) {
  auto net = make_mlp(0);
  torch::optim::SGD early(net->parameters(), 0.1);
  rig::Optimizer optimizer(early);
  rig::Ema ema(net, 0.9);
  const auto model = rig::fully_shard(net);
  model(rows_of_step(0)).sum().backward();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("rig::Optimizer after fully_shard()"));
  EXPECT_THAT(error_of([&] { ema.update(); }), HasSubstr("Ema after fully_shard()"));
  EXPECT_THAT(error_of([&] { return rig::make_ddp(net); }), HasSubstr("not both"));
  EXPECT_THAT(error_of([&] { return rig::fully_shard(net); }), HasSubstr("fully_shard() once"));
  EXPECT_THAT(error_of([&] { rig::move_to(net, torch::kDouble); }),
              HasSubstr("before fully_shard()"));
  torch::optim::SGD mixed({net->parameters()[0], here::ones(3).requires_grad_()}, 0.1);
  EXPECT_THAT(error_of([&] { rig::Optimizer wrapper(mixed); }), HasSubstr("optimizer of its own"));
  net->parameters()[1].set_data(here::zeros(16));
  EXPECT_THAT(error_of([&] { return model(rows_of_step(0)); }),
              HasSubstr("\"0.bias\" was given other memory"));
}

TEST(ShardedAccess, AModuleThatIsRefusedStaysWhole) {
  auto net = make_mlp(0);
  EXPECT_THAT(error_of([&] { return rig::fully_shard(net, {.blocks = {"layers.*"}}); }),
              HasSubstr("no submodule has that name"));
  EXPECT_THAT(error_of([&] { return rig::fully_shard(make_mlp(0, 4 + rig::World().rank())); }),
              HasSubstr("models differ"));
  net->register_parameter("turned", net->parameters()[0].detach().t());
  EXPECT_THAT(error_of([&] { return rig::fully_shard(net); }),
              AllOf(HasSubstr("\"turned\""), HasSubstr("have memory in common")));
  const Tensor x = rows_of_step(0);
  EXPECT_TRUE(same(net->forward(x), make_mlp(0)->forward(x)));
}

TEST(ShardedAccess, AViewOfAWeightThatHadToMoveIsAnErrorAndNotStale) {
  Bag net;
  here::manual_seed(0);
  const Tensor both = here::randn({2, 8});
  net.parameter("first", both[0].detach());
  net.parameter("second", both[1].detach());
  const Tensor expected = both[1].clone();
  const auto model = rig::fully_shard(net);
  EXPECT_THAT(error_of<c10::Error>([&] { return both.sum().item<float>(); }),
              HasSubstr("Take the view in forward()"));
  EXPECT_TRUE(same(whole_state(net)["second"], expected));
}

}  // namespace
