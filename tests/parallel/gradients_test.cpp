#include "tests/support/ranks.h"

namespace {

TEST(Gradients, KeepTheirGraphWithCreateGraph) {
  const rig::World world;
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  const Tensor x = here::randn({12, 8});
  const auto penalise = [](nn::Sequential& module, const Tensor& loss) {
    loss.backward({}, true, /*create_graph=*/true);
    Tensor penalty = here::zeros({});
    for (const Tensor& p : module->parameters())
      penalty = penalty + std::exchange(p.mutable_grad(), {}).square().sum();
    return penalty;
  };
  const auto model = rig::make_ddp(net, {.bucket_bytes = 8});
  // The last bias's gradient is a constant on rank 1, which has no graph.
  const auto loss_of = [](const Tensor& y, int rank) { return (rank == 1 ? y : y.sin()).sum(); };
  const Tensor penalty = penalise(net, loss_of(model(own_rows(x)), world.rank()));
  Tensor total = here::zeros({});
  for (int rank = 0; rank < world.size(); ++rank)
    total = total + loss_of(reference->forward(x.tensor_split(world.size())[rank]), rank);
  const Tensor expected = penalise(reference, total / world.size());
  EXPECT_TRUE(close(penalty, expected));
  penalty.backward();
  (expected * world.size()).backward();
  expect_mean_gradients(net, reference, 1e-4);
}

// The last layer's weight is large enough to leave alone, before the exception.
TEST(Gradients, OfEarlierPassesSurviveAnException) {
  for (const int throwing : {1, 2}) {
    const auto run = [&](nn::Sequential& net, const auto& rows_of, double factor) {
      torch::optim::SGD sgd(net->parameters(), 0.01);
      rig::Optimizer optimizer(sgd);
      const Tensor x = here::randn({3, 12, 8});
      for (int pass = 0; pass < 3; ++pass) {
        const Tensor hidden = net[0]->as<nn::Linear>()->forward(rows_of(x[pass]));
        if (pass == throwing)
          hidden.register_hook([](const Tensor&) { throw rig::Error("out of memory"); });
        const Tensor loss = net[2]->as<nn::Linear>()->forward(hidden).sin().sum() * factor;
        EXPECT_EQ(error_of([&] { loss.backward(); }) == "out of memory", pass == throwing);
      }
      optimizer.step();
    };
    auto reference = make_mlp(0, 1100, 2);
    {
      const Warnings of_other_models;
      run(reference, std::identity(), 1.0 / rig::World().size());
    }
    auto net = make_mlp(0, 1100, 2);
    const auto model = rig::make_ddp(net, {.bucket_bytes = 8});
    run(net, own_rows, 1);
    EXPECT_TRUE(same_state(net, reference, 1e-5)) << throwing;
  }
}

TEST(Gradients, SparseParametersAndBuffersComeFromRankZero) {
  SKIP_WITHOUT_SPARSE_TENSORS();
  const rig::World world;
  const auto make = [](int rank) {
    const Tensor values = here::arange(1.0, 17.0).view({4, 4}).tril(rank - 1) + 0;
    auto bag = std::make_shared<Bag>();
    bag->parameter("coo", values.to_sparse());
    bag->register_buffer("buffer", values.t().to_sparse());
    bag->register_buffer("csr", values.to_sparse_csr());
    return bag;
  };
  const auto bag = make(world.rank());
  const Tensor handle = bag->parameters()[0];
  const auto model = rig::make_ddp(bag);
  const auto expected = make(0);
  EXPECT_TRUE(same(handle.to_dense(), expected->parameters()[0].to_dense()));
  for (size_t i = 0; i < 2; ++i)
    EXPECT_TRUE(same(bag->buffers()[i].to_dense(), expected->buffers()[i].to_dense()));
  (handle.to_dense() * world.rank()).sum().backward();
  EXPECT_TRUE(close(handle.grad().to_dense(), handle.to_dense().sign() * (world.size() - 1) / 2));
}

TEST(Gradients, LbfgsSearchesOnTheMeanLoss) {
  const auto fit = [](nn::Sequential& net, const Tensor& x) {
    torch::optim::LBFGS lbfgs(
        net->parameters(),
        torch::optim::LBFGSOptions(1).max_iter(5).line_search_fn("strong_wolfe"));
    rig::Optimizer optimizer(lbfgs);
    return optimizer.step([&] {
      optimizer.zero_grad();
      Tensor loss = (net->forward(x) - x.slice(1, 0, 2).square()).square().mean();
      loss.backward();
      return loss;
    });
  };
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  for (const auto& module : {net, reference}) rig::move_to(module, torch::kDouble);
  const Tensor x = here::randn({12, 8}, torch::kDouble);
  const Tensor expected = fit(reference, x);
  const auto model = rig::make_ddp(net);
  EXPECT_TRUE(close(fit(net, own_rows(x)), expected, 1e-9));
  EXPECT_TRUE(same_state(net, reference, 1e-7));
}

}  // namespace
