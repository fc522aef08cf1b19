#include "tests/pool/late_device.h"
#include "tests/pool/served.h"

namespace {

rig::detail::PoolHooks on_late_device() {
  return {
      .stream_device = LateDevice::instance().getDevice(),
      .copy = [](const Tensor& to, const Tensor& from) { LateDevice::instance().copy(to, from); }};
}

TEST(DeviceRoute, ComputeWaitsForCopiesThatCompleteLate) {
  switch_at_random(on_late_device(), 800);
}

TEST(DeviceRoute, TheTestDeviceExposesAMissingWait) {
  const TempFolder folder;
  rig::ModelPool pool({.capacity_bytes = 1 << 20}, on_late_device());
  const Served model(pool, folder, 0, 64, 30, "", {.plan = rig::LoadPlan()});
  const Served other(pool, folder, 1, 64, 30, "", {.plan = rig::LoadPlan()});
  LateDevice::instance().honours_events = false;
  bool always_right = true;
  for (int i = 0; i < 200 && always_right; ++i) {
    always_right = (i % 2 == 0 ? model : other).answers();
    (i % 2 == 0 ? model : other).handle.evict();
  }
  LateDevice::instance().honours_events = true;
  EXPECT_FALSE(always_right);
}

TEST(DeviceRoute, CopiesWaitForTheComputeThatLastUsedTheirMemory) {
  const TempFolder folder;
  rig::ModelPool pool({.capacity_bytes = Served::kBytes}, on_late_device());
  const Served a(pool, folder, 0);
  const Served b(pool, folder, 1);
  EXPECT_TRUE(a.answers());
  const int before = LateDevice::instance().waits_for_compute;
  EXPECT_TRUE(b.answers());
  EXPECT_EQ(LateDevice::instance().waits_for_compute, before + 1);
}

TEST(Gpu, PoolGivesTheResidentModelsOutput) {
  if (!torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
  const TempFolder folder;
  rig::ModelPool pool({.device = torch::kCUDA, .capacity_bytes = 20 << 20});
  const Tensor x = torch::randn({64, 8}, torch::kCUDA);
  std::vector<std::pair<rig::ModelHandle<nn::SequentialImpl>, Tensor>> models;
  for (const int64_t layers : {3, 4, 12}) {
    auto resident = make_mlp(layers, 1024, layers);
    const auto path = folder / c10::str(layers, ".safetensors");
    rig::save(resident, path);
    rig::move_to(resident, torch::kCUDA);
    const rig::Evaluation scope(resident);
    models.emplace_back(
        pool.add(make_mlp(0, 1024, layers), path, {.keep_in_host_memory = layers == 4}),
        resident->forward(x));
  }
  for (int i = 0; i < 60; ++i) EXPECT_TRUE(same(models[i % 3].first(x), models[i % 3].second));
}

TEST(Gpu, MixedPrecisionTrainingFollowsTheCpu) {
  if (!torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
  const auto train = [](torch::Device device, rig::Precision precision) {
    auto net = make_mlp(0);
    rig::move_to(net, device);
    torch::optim::SGD sgd(net->parameters(), 0.1);
    rig::Optimizer optimizer(sgd, {.precision = precision, .loss_scale = {.initial = 256}});
    for (auto& batch :
         rig::make_loader(torch::randn({40, 8}), {.batch_size = 4, .device = device})) {
      optimizer.zero_grad();
      const auto scope = optimizer.autocast();
      optimizer.scale_loss(net->forward(batch).square().mean()).backward();
      optimizer.step();
    }
    rig::move_to(net, torch::kCPU);
    return net;
  };
  EXPECT_TRUE(same_state(train(torch::kCUDA, rig::Precision::Float16),
                         train(torch::kCPU, rig::Precision::Float32), 1e-2));
}

}  // namespace
