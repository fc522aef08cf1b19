#include "tests/parallel/rerun.h"
#include "tests/support/ranks.h"

namespace {

// It uses its block twice, so each of the block's gradients gets two terms.
struct Twice : nn::Module {
  explicit Twice(std::string rerun) : how(std::move(rerun)) {
    here::manual_seed(0);
    block = register_module(
        "block", here::placed(nn::Sequential(nn::Linear(8, 8), nn::Tanh(), nn::BatchNorm1d(8))));
  }
  Tensor forward(const Tensor& x) { return once(once(x.clone().requires_grad_())).sin().sum(); }
  Tensor once(const Tensor& x) {
    if (how == "by hand") return Rerun::apply(x, block.get());
    return how == "recompute" ? rig::recompute(block, x) : block->forward(x);
  }

  std::string how;
  nn::Sequential block = nullptr;
};

TEST(Reruns, GiveTheGradientsAndStatisticsOfOneProcessAlsoAfterNoSync) {
  for (const std::string how : {"by hand", "recompute"}) {
    Twice net(how);
    // A rerun by hand moves the statistics twice in one process too.
    Twice reference(how == "by hand" ? how : "not");
    const auto model = rig::make_ddp(net, {.bucket_bytes = 8});
    const Tensor x = here::randn({3, 12, 8});
    for (int pass = 0; pass < 3; ++pass) {
      const auto scope = model.no_sync(pass == 1);
      model(own_rows(x[pass])).backward();
      reference.forward(x[pass]).backward();
    }
    expect_mean_gradients(net, reference, 1e-4);
    EXPECT_TRUE(same_state(net, reference, 1e-5)) << how;
  }
}

TEST(Reruns, ANestedPassIsPartOfTheOuterOneInJoin) {
  const rig::World world;
  for (const std::string how : {"by hand", "recompute", "with a penalty"}) {
    const auto loss_of = [&](const auto& forward, const Tensor& rows) {
      const Tensor x = rows.clone().requires_grad_();
      Tensor loss = forward(x);
      if (how != "with a penalty") return loss;
      return loss + (0.01 * torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true)[0]
                                .square()
                                .sum());
    };
    Twice net(how);
    Twice reference(how == "by hand" ? how : "not");
    const Tensor x = here::randn({world.size(), world.size(), 6, 8});  // Step, rank, row.
    torch::optim::SGD reference_sgd(reference.parameters(), 0.01);
    for (int step = 0; step < world.size(); ++step) {
      reference_sgd.zero_grad();
      const auto forward = [&](const Tensor& rows) { return reference.forward(rows); };
      (loss_of(forward, x[step].slice(0, step).flatten(0, 1)) / world.size()).backward();
      reference_sgd.step();
    }
    const auto model = rig::make_ddp(net);
    torch::optim::SGD sgd(net.parameters(), 0.01);
    int steps = 0;
    const auto step = [&] {
      sgd.step();
      ++steps;
    };
    rig::join(
        [&] {
          for (int batch = 0; batch <= world.rank(); ++batch) {
            sgd.zero_grad();
            loss_of(model, x[batch][world.rank()]).backward();
            step();
          }
        },
        step);
    EXPECT_EQ(steps, world.size());
    EXPECT_TRUE(same_state(net, reference, 1e-4)) << how;
  }
}

TEST(Reruns, RecomputeTakesTheWrapperItself) {
  Twice net("recompute");
  Twice reference("not");
  const Tensor x = here::randn({12, 8});
  const auto model = rig::make_ddp(net);
  rig::recompute(model, own_rows(x)).backward();
  reference.forward(x).backward();
  expect_mean_gradients(net, reference, 1e-4);
  EXPECT_TRUE(same_state(net, reference, 1e-5));
}

}  // namespace
