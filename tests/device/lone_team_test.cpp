// What a host with one GPU can test of the code for several. A team of one skips it otherwise.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tests/device/steady.h"
#include "torchrig/comm/current.h"
#include "torchrig/parallel/device_batch_norm.h"

namespace {

class LoneTeam : public testing::Test {
 protected:
  void SetUp() override {
    if (!rig::detail::has_device_backend(here::device().type()))
      GTEST_SKIP() << "it needs a device with a backend";
    team = rig::detail::open_world({})->split(0);
    team->process_group();
  }

  std::shared_ptr<rig::detail::Team> team;
};

TEST_F(LoneTeam, ASteadyStepNeverWaitsForTheDevice) {
  EXPECT_TRUE(train_without_waiting(false).isfinite().all().item<bool>());
}

TEST_F(LoneTeam, TheBackendConnectsCarriesAndShutsDown) {
  const Tensor expected = here::randn({1000});
  std::vector tensors{expected.clone()};
  Tensor gathered;
  expect_no_waits([&] {
    for (const auto op : {rig::Reduce::Sum, rig::Reduce::Mean, rig::Reduce::Max}) {
      team->all_reduce("test", tensors, op);
      team->run(rig::detail::Call("test"), here::device(), false,
                [&](auto& transport, auto& waiter) {
                  transport.reduce_scatter(tensors, {op}, {}, waiter);
                  transport.all_gather_shards(tensors, {}, waiter);
                });
    }
    team->broadcast("test", tensors, 0);
    gathered = team->all_gather("test", tensors[0]);
  });
  EXPECT_TRUE(same(gathered[0], expected));
  const int64_t before = simulated::calls_of("shutdown");
  team.reset();
  EXPECT_EQ(simulated::calls_of("shutdown") - before, here::is_simulated() ? 1 : 0);
}

TEST_F(LoneTeam, BatchNormOnTheDeviceIsStockBatchNorm) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    const auto run = [&](bool ours) {
      here::manual_seed(0);
      const Tensor x = (here::randn({6, 4, 3, 3}) + 2).contiguous(format).requires_grad_();
      const Tensor weight = here::randn({4}).requires_grad_();
      const Tensor bias = here::randn({4}).requires_grad_();
      const Tensor mean = here::zeros({4});
      const Tensor variance = here::ones({4});
      const Tensor y =
          ours ? rig::detail::device_batch_norm(*team, {x, weight, bias, mean, variance, 0.1, 1e-5})
               : torch::batch_norm(x, weight, bias, mean, variance, true, 0.1, 1e-5, false);
      y.sin().sum().backward();
      return std::vector{y, x.grad(), weight.grad(), bias.grad(), mean, variance};
    };
    const auto expected = run(false);
    std::vector<Tensor> results = run(true);
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_TRUE(results[i].allclose(expected[i], 1e-4, 1e-4)) << format << i;
  }
}

}  // namespace
