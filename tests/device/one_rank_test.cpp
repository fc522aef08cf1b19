#include "tests/device/faults.h"
#include "tests/pool/served.h"
#include "torchrig/core/streams.h"

namespace {

using testing::Contains;

class OnDevice : public testing::Test {
 protected:
  void SetUp() override {
    if (here::is_cpu()) GTEST_SKIP() << "it needs a device";
  }
};

TEST_F(OnDevice, ARemovedWaitInTheLoaderIsFound) {
  SKIP_UNLESS_SIMULATED();
  const auto epoch = [] {
    for (const Tensor& batch : rig::make_loader(torch::ones({8, 3}), {.batch_size = 2}))
      batch.sum();
  };
  const int64_t waits = simulated::host_waits();
  epoch();
  EXPECT_EQ(simulated::host_waits(), waits);
  EXPECT_THAT(faults_without_waits(epoch), Contains(HasSubstr("after a copy from the host")));
}

TEST_F(OnDevice, ARemovedWaitInThePoolIsFound) {
  SKIP_UNLESS_SIMULATED();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = Served::kBytes});
  const Served a(pool, folder, 0, 64, 3, "", {.plan = rig::LoadPlan()});
  const Served b(pool, folder, 1, 64, 3, "", {.plan = rig::LoadPlan()});
  const auto switch_models = [&] {
    for (const Served* model : {&a, &b}) model->handle(model->input);
  };
  switch_models();
  // One model's weights overwrite the other's, which may still be running.
  EXPECT_THAT(faults_without_waits(switch_models),
              Contains(testing::StartsWith("a copy from the host writes")));
}

struct DrawsOnTheDevice : torch::data::datasets::Dataset<DrawsOnTheDevice, Tensor> {
  Tensor get(size_t /*index*/) override {
    return torch::dropout(torch::rand(8, here::device().type()), 0.5, true);
  }
  std::optional<size_t> size() const override { return 6; }
};

TEST_F(OnDevice, ALoadersWorkersAreOnTheRanksDeviceWithGeneratorsOfTheirOwn) {
  const auto epoch = [](int workers) {
    std::vector<Tensor> rows;
    for (auto& batch : rig::make_loader(DrawsOnTheDevice(), {.workers = workers, .seed = 1})) {
      torch::rand(1, here::device());
      rows.push_back(batch[0]);
    }
    return torch::stack(rows);
  };
  const Tensor expected = epoch(0);
  EXPECT_FALSE(same(expected[0], expected[1]));
  EXPECT_TRUE(same(epoch(3), expected));
}

TEST_F(OnDevice, SkippedStepsAreUncountedWheneverTheHostLearnsOfThem) {
  const auto train = [](torch::Device device, const std::string& kind, bool asks) {
    const std::vector p{torch::ones(3, device).requires_grad_(),
                        torch::ones(2, device).requires_grad_()};
    std::unique_ptr<torch::optim::Optimizer> stock;
    const auto momentum = torch::optim::SGDOptions(0.1).momentum(0.9);
    if (kind == "Adam") stock = std::make_unique<torch::optim::Adam>(p, 0.1);
    if (kind == "Adagrad")
      stock = std::make_unique<torch::optim::Adagrad>(
          p, torch::optim::AdagradOptions(0.1).lr_decay(0.5));
    if (kind == "SGD") stock = std::make_unique<torch::optim::SGD>(p, momentum);
    if (kind == "dampened")
      stock =
          std::make_unique<torch::optim::SGD>(p, torch::optim::SGDOptions(momentum).dampening(0.5));
    if (kind == "RMSprop") stock = std::make_unique<torch::optim::RMSprop>(p, 0.1);
    rig::Optimizer optimizer(*stock, {.precision = rig::Precision::Float16,
                                      .loss_scale = {.initial = 64, .growth_interval = 2}});
    // Capitals overflow, and only a and A reach the second parameter.
    for (const char step : std::string("AaBAbaaBabA")) {
      optimizer.zero_grad();
      const Tensor loss =
          p[0].sin().sum() + (std::tolower(step) == 'a' ? p[1].exp().sum() : p[0][0]);
      optimizer.scale_loss(loss * (std::isupper(step) != 0 ? INFINITY : 1)).backward();
      optimizer.step();
      if (asks) {
        EXPECT_EQ(optimizer.step_was_skipped(), std::isupper(step) != 0);
      }
    }
    const auto state = optimizer.state_dict().toGenericDict().at("state").toGenericDict();
    for (int64_t i = 0; i < 2 && state.at(i).toGenericDict().contains("step"); ++i)
      EXPECT_EQ(state.at(i).toGenericDict().at("step").toTensor().item<int>(), i == 0 ? 6 : 4);
    return torch::cat({p[0], p[1], torch::full(1, optimizer.loss_scale(), device)}).cpu();
  };
  for (const std::string kind : {"Adam", "Adagrad", "SGD", "dampened", "RMSprop"}) {
    const Tensor late = train(here::device(), kind, false);
    EXPECT_TRUE(same(late, train(here::device(), kind, true))) << kind;
    EXPECT_TRUE(close(late, train(torch::kCPU, kind, true))) << kind;
  }
}

TEST_F(OnDevice, TrainingHasAStreamOfItsOwn) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 4096});
  const auto net = make_mlp(0);
  c10::Stream stream = rig::detail::current_stream(here::device());
  pool.train(net, [&](int64_t) { stream = rig::detail::current_stream(here::device().type()); },
             {.steps = 1})
      .wait();
  EXPECT_EQ(stream.device(), here::device());
  EXPECT_NE(stream, rig::detail::current_stream(here::device()));
}

TEST_F(OnDevice, TrainingKeepsItsActivationsAndGradientsInTheWorkspace) {
  SKIP_UNLESS_SIMULATED();
  constexpr int64_t kLayerBytes = 64 * 64 * 4;
  const Tensor input = here::randn({64, 64});
  const void* const input_address = input.const_data_ptr();
  // Returns the memory that it took beside the arena, and the tensors that outlive the task.
  const auto train = [&](int64_t workspace_bytes) {
    here::manual_seed(0);
    nn::Sequential net;
    for (int i = 0; i < 20; ++i)
      net->extend(*nn::Sequential(nn::Linear(64, 64), nn::Dropout(0.1), nn::Tanh()));
    here::placed(net);
    torch::optim::SGD sgd(net->parameters(), 0.1);
    rig::ModelPool pool({.device = here::device(), .capacity_bytes = 80 * kLayerBytes});
    simulated::take_peak_bytes();
    const int64_t idle = simulated::take_peak_bytes();
    int64_t beside = 0;
    Tensor output;
    const auto step = [&](int64_t) {
      sgd.zero_grad();
      (output = net->forward(input)).square().mean().backward();
      sgd.step();
      beside = std::max(beside, simulated::take_peak_bytes() - idle);
    };
    pool.train(net, step, {.steps = 3, .workspace_bytes = workspace_bytes}).wait();
    return std::pair(
        beside, std::vector{output.detach(), net->parameters()[0], net->parameters()[0].grad()});
  };
  const auto [without, expected] = train(0);
  EXPECT_GT(without, 24 * kLayerBytes);
  for (const int64_t layers : {60, 10}) {
    const auto [beside, results] = train(layers * kLayerBytes);
    EXPECT_LT(beside, layers == 60 ? 6 * kLayerBytes : without - (5 * kLayerBytes));
    for (size_t i = 0; i < results.size(); ++i) EXPECT_TRUE(same(results[i], expected[i])) << i;
  }
  EXPECT_EQ(input.const_data_ptr(), input_address);
}

TEST_F(OnDevice, AWriteToAnActivationInTheWorkspaceIsStillAnError) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 16});
  auto net = make_mlp(0);
  const auto step = [&](int64_t) {
    net->forward(here::ones({2, 8})).exp().add_(1).sum().backward();
  };
  EXPECT_THAT([&] { pool.train(net, step, {.steps = 1, .workspace_bytes = 1 << 16}).wait(); },
              testing::ThrowsMessage<c10::Error>(HasSubstr("modified by an inplace operation")));
}

TEST_F(OnDevice, AModelInHostMemoryPinsLittleMoreThanItsSize) {
  SKIP_UNLESS_SIMULATED();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  at::accelerator::synchronizeDevice(here::device().index());
  const int64_t before = simulated::pinned_bytes();
  const Served model(pool, folder, 0, 64, 17, "");
  EXPECT_GT(model.handle.bytes(), 1 << 18);
  EXPECT_LT(simulated::pinned_bytes() - before, model.handle.bytes() * 1.1);
  EXPECT_TRUE(model.answers());
}

}  // namespace
