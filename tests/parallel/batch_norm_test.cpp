#include "tests/support/ranks.h"

namespace {

// `rows` go to the ranks in turn.
template <typename Layer>
void expect_like_joined_batch(const nn::BatchNormOptions& options, std::vector<int64_t> shape,
                              const std::vector<int64_t>& rows,
                              const std::function<Tensor(const Tensor&)>& prepare = {},
                              double tolerance = 2e-5) {
  const rig::World world;
  here::manual_seed(0);
  auto layer = here::placed(Layer(options));
  auto reference = here::placed(Layer(options));
  for (const Tensor& parameter : layer->parameters()) parameter.detach().normal_();
  rig::load_state_dict(reference, rig::state_dict(layer));
  rig::move_to(reference, torch::kDouble);
  const auto model = rig::make_ddp(layer);
  std::vector<int64_t> sizes(world.size());
  for (int rank = 0; rank < world.size(); ++rank) sizes[rank] = rows[rank % rows.size()];
  shape.insert(shape.begin(), c10::sum_integers(sizes));
  const auto own = [&](const Tensor& joined) {
    return joined.split_with_sizes(sizes)[world.rank()];
  };
  for (int step = 0; step < 3; ++step) {
    const Tensor values = prepare ? prepare(here::randn(shape)) : here::randn(shape);
    const Tensor weights = here::randn(shape).to(values.dtype());
    const Tensor x = own(values).detach().requires_grad_();
    const Tensor joined = values.to(torch::kDouble).requires_grad_();
    const Tensor y = model(x);
    const Tensor expected = reference(joined);
    y.backward(own(weights));
    expected.backward(weights.to(torch::kDouble));
    EXPECT_TRUE(close(y, own(expected).to(x.dtype()), tolerance));
    EXPECT_TRUE(close(x.grad(), own(joined.grad()).to(x.dtype()), tolerance));
  }
  rig::move_to(reference, torch::kFloat);
  expect_mean_gradients(layer, reference, tolerance);
  EXPECT_TRUE(same_state(layer, reference, tolerance));
  EXPECT_TRUE(layer->is_training());
}

TEST(SyncBatchNorm, EqualsOneProcessInEveryDimension) {
  expect_like_joined_batch<nn::BatchNorm1d>(5, {5}, {4});
  expect_like_joined_batch<nn::BatchNorm1d>(5, {5, 7}, {4});
  expect_like_joined_batch<nn::BatchNorm2d>(3, {3, 5, 5}, {2});
  expect_like_joined_batch<nn::BatchNorm3d>(3, {3, 2, 3, 4}, {2});
}

TEST(SyncBatchNorm, TakesUnevenEmptyAndSingleRowBatches) {
  expect_like_joined_batch<nn::BatchNorm2d>(3, {3, 4, 4}, {0, 5, 2});
  expect_like_joined_batch<nn::BatchNorm1d>(3, {3}, {1, 6, 0});
}

TEST(SyncBatchNorm, TakesEveryOption) {
  expect_like_joined_batch<nn::BatchNorm1d>(nn::BatchNormOptions(3).affine(false), {3}, {4, 2});
  expect_like_joined_batch<nn::BatchNorm1d>(nn::BatchNormOptions(3).track_running_stats(false), {3},
                                            {4, 2});
  expect_like_joined_batch<nn::BatchNorm1d>(nn::BatchNormOptions(3).momentum(std::nullopt), {3},
                                            {4, 1});
}

TEST(SyncBatchNorm, TakesAFarMeanChannelsLastAndBFloat16) {
  expect_like_joined_batch<nn::BatchNorm2d>(
      3, {3, 6, 6}, {3, 2}, [](const Tensor& x) { return x + (here::is_cpu() ? 1e5 : 10); });
  expect_like_joined_batch<nn::BatchNorm2d>(3, {3, 6, 6}, {3, 2}, [](const Tensor& x) {
    return x.contiguous(torch::MemoryFormat::ChannelsLast);
  });
  expect_like_joined_batch<nn::BatchNorm2d>(
      3, {3, 6, 6}, {3, 2}, [](const Tensor& x) { return x.to(torch::kBFloat16); }, 1e-2);
}

TEST(SyncBatchNorm, NoCodeOfTheProgramSeesALayerOutOfTrainingMode) {
  struct Watched : nn::BatchNorm1dImpl {
    using BatchNorm1dImpl::BatchNorm1dImpl;
    void train(bool /*on*/) override { ADD_FAILURE() << "train() was called"; }
  };
  auto stock = here::placed(nn::BatchNorm1d(3));
  const auto watched = here::placed(std::make_shared<Watched>(3));
  const auto model = rig::make_ddp(nn::ModuleList(stock, watched));
  model.run([&] {
    watched->forward(stock(here::randn({2, 3})));
    EXPECT_TRUE(stock->is_training());
    EXPECT_THROW(stock(here::randn({2, 4})), rig::Error);
    EXPECT_TRUE(stock->is_training());
  });
}

TEST(SyncBatchNorm, HasSecondDerivatives) {
  const auto penalise = [](const auto& model, const Tensor& values) {
    const Tensor x = values.clone().requires_grad_();
    torch::autograd::grad({model(x).sin().sum()}, {x}, {}, true, /*create_graph=*/true)[0]
        .square()
        .sum()
        .backward();
  };
  auto layer = here::placed(nn::BatchNorm1d(3));
  auto reference = here::placed(nn::BatchNorm1d(3));
  here::manual_seed(0);
  const Tensor x = here::randn({12, 3});
  penalise(rig::make_ddp(layer), own_rows(x));
  penalise([&](const Tensor& input) { return reference(input); }, x);
  expect_mean_gradients(layer, reference, 1e-4);
}

TEST(SyncBatchNorm, LeavesInstanceNormAndATurnedOffModelLocal) {
  here::manual_seed(0);
  const Tensor x = own_rows(here::randn({12, 3, 5}));
  auto instance = here::placed(
      nn::InstanceNorm1d(nn::InstanceNorm1dOptions(3).affine(true).track_running_stats(true)));
  EXPECT_TRUE(same(rig::make_ddp(instance)(x), instance(x)));
  auto batch = here::placed(nn::BatchNorm1d(3));
  EXPECT_TRUE(same(rig::make_ddp(batch, {.sync_batch_norm = false})(x), batch(x)));
}

TEST(SyncBatchNorm, EvaluatingOnOneRankNeedsNoOther) {
  const rig::World world;
  auto net = here::placed(nn::Sequential(
      nn::BatchNorm1d(3), nn::BatchNorm1d(nn::BatchNormOptions(3).track_running_stats(false))));
  const auto model = rig::make_ddp(net);
  if (world.rank() == 0) {
    const Tensor x = here::randn({4, 3});
    {
      const rig::Evaluation scope(model);
      EXPECT_TRUE(same(model(x), net->forward(x)));
    }
    net->eval();
    EXPECT_TRUE(same(model(x), net->forward(x)));
  }
  world.barrier();
}

TEST(SyncBatchNorm, IsAnErrorOnADeviceThatCannot) {
  const auto model = rig::make_ddp(
      nn::BatchNorm1d(nn::BatchNormOptions(3).affine(false).track_running_stats(false)));
  EXPECT_THAT(error_of([&] { return model(torch::empty({4, 3}, torch::kMeta)); }),
              HasSubstr("cannot be synchronised on meta"));
}

}  // namespace
