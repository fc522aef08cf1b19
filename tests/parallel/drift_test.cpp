#include "tests/support/ranks.h"

namespace {

// As in SAC, a model and a loose tensor that starts from other values on each rank.
struct LooseTraining {
  void run(const std::function<void()>& zero_grad, const std::function<void()>& step) const {
    for (int i = 0; i < 5; ++i) {
      zero_grad();
      const Tensor output = model(x).sum();
      (output * alpha.detach()).sum().backward();
      (output.detach() * alpha).sum().backward();  // This reaches no model.
      step();
      if (!here::is_cpu()) output.item();  // A device's comparison is read once it has arrived.
    }
  }

  template <typename Optimizer>
  void run(Optimizer& optimizer) const {
    run([&] { optimizer.zero_grad(); }, [&] { optimizer.step(); });
  }

  std::vector<Tensor> all_tensors() const {
    auto tensors = net->parameters();
    tensors.push_back(alpha);
    return tensors;
  }

  double rank = rig::World().rank();
  nn::Sequential net = make_mlp(0);
  rig::Ddp<nn::SequentialImpl> model = rig::make_ddp(net);
  Tensor alpha = here::full({3}, 1 + rank).requires_grad_();
  Tensor x = here::full({1, 8}, 1 + rank).requires_grad_();
};

TEST(Drift, AnOptimizerKeepsItsLooseTensorsEqualAsIfTheyWereWrapped) {
  const LooseTraining wrapped;
  nn::ParameterList list;
  list->append(wrapped.alpha);
  const auto wrapper = rig::make_ddp(list);
  torch::optim::SGD stock(wrapped.all_tensors(), 0.01);
  wrapped.run(stock);

  const LooseTraining loose;
  torch::optim::SGD sgd(loose.all_tensors(), 0.01);
  rig::Optimizer optimizer(sgd);
  loose.run(optimizer);
  EXPECT_TRUE(same_on_all_ranks(loose.alpha));
  EXPECT_TRUE(close(loose.alpha, wrapped.alpha));
  EXPECT_TRUE(same_state(loose.net, wrapped.net, 1e-5));
  EXPECT_THAT(error_of([&] { rig::mark_rank_local(loose.alpha); }), HasSubstr("before making"));
}

TEST(Drift, ALooseTensorFollowsNoSyncAndJoinAndMayBeUnusedOnSomeRanks) {
  const LooseTraining training;
  const auto& model = training.model;
  torch::optim::SGD sgd(training.all_tensors(), 0.01);
  rig::Optimizer optimizer(sgd);
  const auto backward = [&] {
    const Tensor output = model(training.x).sum();
    (training.rank == 1 ? output * training.alpha.sum() : output).backward();
  };
  for (int i = 0; i < training.rank; ++i) {
    const auto scope = model.no_sync();
    backward();
  }
  backward();
  EXPECT_TRUE(same_on_all_ranks(training.alpha.grad()));
  rig::join(optimizer, [&] {
    for (int i = 0; i <= training.rank; ++i) {
      optimizer.zero_grad();
      backward();
      optimizer.step();
    }
  });
  EXPECT_TRUE(same_on_all_ranks(training.alpha));
  EXPECT_FALSE(same(training.alpha, here::ones(3)));
}

TEST(Drift, ALayerOrAWrapperThatCameLaterIsCoveredFromTheFirstStep) {
  auto net = make_mlp(0);
  auto late = here::placed(nn::Linear(2, 7));
  auto parameters = net->parameters();
  parameters.insert(parameters.end(), {late->weight, late->bias});
  torch::optim::SGD sgd(parameters, 0.1);
  rig::Optimizer optimizer(sgd);
  auto model = rig::make_ddp(net);
  for (int step = 0; step < 3; ++step) {
    if (step == 1) model = rig::make_ddp(net);
    late->forward(model(here::full({1, 8}, rig::World().rank() + 1.0))).sum().backward();
    optimizer.step();
    EXPECT_TRUE(same_on_all_ranks(late->weight));
  }
}

TEST(Drift, ATensorThatIsDeclaredOrAllowedStaysEachRanksOwn) {
  for (const bool declares : {true, false}) {
    LooseTraining training;
    if (declares) rig::mark_rank_local(training.alpha);
    if (!declares) training.model = rig::make_ddp(training.net, {.warn_of_drift = false});
    torch::optim::SGD sgd(training.all_tensors(), 0.01);
    rig::Optimizer optimizer(sgd);
    training.run(optimizer);
    EXPECT_FALSE(same_on_all_ranks(training.alpha));
    EXPECT_TRUE(same_on_all_ranks(training.net->parameters()[0]));
  }
}

TEST(Drift, ARunThatHadDriftedResumesWithRankZerosValues) {
  const TempFolder own;
  const std::filesystem::path folder = common_run_folder(own);
  for (const bool is_kept_equal : {false, true}) {
    LooseTraining training;
    training.model = rig::make_ddp(training.net, {.warn_of_drift = is_kept_equal});
    torch::optim::Adam adam(training.all_tensors());
    rig::Optimizer optimizer(adam);
    rig::Checkpoints checkpoints(folder, training.net, optimizer);
    EXPECT_EQ(checkpoints.resume(), is_kept_equal);
    training.run(optimizer);
    EXPECT_EQ(static_cast<bool>(same_on_all_ranks(training.alpha)), is_kept_equal);
    checkpoints.save();
  }
}

TEST(Drift, ALooseTensorInAnotherOptimizerIsAnError) {
  const LooseTraining training;
  torch::optim::SGD sgd({training.alpha}, 0.01);
  rig::Optimizer optimizer(sgd);
  EXPECT_THAT(error_of([&] { training.run(optimizer); }), HasSubstr("shape [3]"));
  EXPECT_TRUE(same(training.alpha, here::full({3}, 1 + training.rank)));
  EXPECT_EQ(kind_thrown_by([&] { training.run(sgd); }), rig::Error::Kind::Drift);
}

TEST(Drift, RanksTrainModelsOfTheirOwn) {
  const auto own = make_mlp(rig::World().rank());
  torch::optim::SGD sgd(own->parameters(), 0.01);
  const auto backward = [&] { own.ptr()->forward(here::ones({1, 8})).sum().backward(); };
  backward();
  EXPECT_NO_THROW(rig::Optimizer(sgd).step());

  const LooseTraining training;
  EXPECT_NO_THROW(training.run([] {},
                               [&] {
                                 if (training.rank > 0) return;
                                 backward();
                                 sgd.step();
                               }));
}

TEST(Drift, AStepAfterPassesUnderNoSyncAloneIsRefused) {
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  const auto loss_of = [&](int part) {
    if (part == 1) throw rig::Error("out of memory");
    return model(here::ones({1, 8})).sum();
  };
  EXPECT_THROW(rig::accumulate_gradients(model, optimizer, std::array{0, 1}, loss_of), rig::Error);
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("never averaged"));
  optimizer.zero_grad(false);
  optimizer.step();
  EXPECT_TRUE(same_state(net, make_mlp(0)));
}

TEST(Drift, WeightsThatStepDifferentlyAreAnErrorOnAllRanks) {
  const LooseTraining training;
  torch::optim::SGD sgd(training.net->parameters(), 0.1 * (1 + training.rank));
  EXPECT_THAT(error_of([&] { training.run(sgd); }), HasSubstr("\"0.weight\" differs"));
}

}  // namespace
