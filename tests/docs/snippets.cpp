// The code that the pages under docs/ quote.

#include "tests/support/support.h"

namespace {

TEST(Docs, CollectivesInAWorldOfOneKeepTheValues) {
  const rig::World world;
  const auto own = torch::full({2}, world.rank() + 1.0, world.device());
  const auto largest = world.all_reduce(own.clone(), rig::Reduce::Max);
  const auto joined = world.concatenate(own);
  EXPECT_TRUE(same(largest, own));
  EXPECT_TRUE(same(joined, own));
}

TEST(Docs, ATuningKeepsFreedMemory) {
  const rig::CpuTuning tuning;
  torch::ones(1 << 20);
  EXPECT_GE(rig::cached_memory_bytes(), 4 << 20);
}

TEST(Docs, JoinRunsTheWholeLoop) {
  const rig::World world({.device_type = torch::kCPU});
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  const std::vector<Tensor> batches{torch::randn({4, 8}), torch::randn({3, 8})};
  rig::join(optimizer, [&] {
    for (const auto& batch : batches) {
      optimizer.zero_grad();
      model(batch).square().mean().backward();
      optimizer.step();
    }
  });
  EXPECT_FALSE(same_state(net, make_mlp(0)));
}

TEST(Docs, AMixedPrecisionStepChangesTheWeights) {
  auto net = make_mlp(0);
  const auto input = torch::randn({4, 8});
  const auto target = torch::zeros({4}, torch::kLong);
  torch::optim::AdamW adamw(net->parameters(), 1e-3);
  rig::Optimizer optimizer(adamw, {.precision = rig::Precision::BFloat16});

  optimizer.zero_grad();
  torch::Tensor loss;
  {
    const auto scope = optimizer.autocast();
    loss = torch::cross_entropy_loss(net->forward(input), target);
  }
  optimizer.scale_loss(loss).backward();
  optimizer.clip_grad_norm(1.0);
  optimizer.step();
  EXPECT_FALSE(same_state(net, make_mlp(0)));
}

TEST(Docs, TwoOptimizersShareOneScale) {
  torch::optim::Adam adam(make_mlp(0)->parameters());
  torch::optim::SGD sgd(make_mlp(1)->parameters(), 0.1);
  rig::Optimizer first(adam, {.precision = rig::Precision::Float16});
  const rig::Optimizer second(sgd, {.share_scale_with = &first});
  EXPECT_EQ(second.loss_scale(), 65536);
}

TEST(Docs, OptimizerStateGoesThroughAFile) {
  const TempFolder folder;
  const auto path = folder / "optimizer.pt";
  auto net = make_mlp(0);
  torch::optim::AdamW adamw(net->parameters(), 0.25);
  rig::Optimizer optimizer(adamw);
  net->forward(torch::ones({1, 8})).sum().backward();
  optimizer.step();
  torch::optim::AdamW fresh(net->parameters(), 1.0);
  rig::Optimizer resumed(fresh);
  rig::save_object(optimizer.state_dict(), path);
  resumed.load_state_dict(rig::load_object(path));
  EXPECT_EQ(fresh.param_groups()[0].options().get_lr(), 0.25);
  ASSERT_EQ(fresh.state().size(), 4U);
  for (const auto& [key, state] : adamw.state()) {
    using State = torch::optim::AdamWParamState;
    EXPECT_TRUE(dynamic_cast<State&>(*fresh.state().at(key)) == dynamic_cast<State&>(*state));
  }
}

TEST(Docs, EachTeamTrainsItsOwnModel) {
  const rig::World world({.device_type = torch::kCPU});
  const auto net = make_mlp(0);
  const auto data = torch::randn({64, 8});
  const auto team = world.split(world.rank() % 2);
  const auto model = rig::make_ddp(net, team);
  auto loader = rig::make_loader(data, {.batch_size = 32, .communicator = team});
  rig::Metrics metrics(team);
  for (const auto& batch : loader) metrics.add("rows", model(batch).size(0));
  EXPECT_EQ(metrics.reduce().at("rows"), 32);
}

TEST(Docs, AStartedSumOverlapsOtherWork) {
  const rig::World world({.device_type = torch::kCPU});
  const auto counts = torch::ones(3);
  auto net = make_mlp(0);
  const auto input = torch::randn({4, 8});
  auto pending = world.start_all_reduce(counts);
  const auto output = net->forward(input);  // Runs while the sum travels.
  const auto totals = pending.wait();
  EXPECT_TRUE(totals.is_same(counts));
}

TEST(Docs, RecomputedBlocksGetGradients) {
  const std::vector<nn::Linear> blocks{nn::Linear(8, 8), nn::Linear(8, 8)};
  auto x = torch::randn({4, 8});
  for (const auto& block : blocks) x = rig::recompute(block, x);
  x.sum().backward();
  EXPECT_TRUE(blocks[0]->weight.grad().defined());
}

TEST(Docs, ATieSurvivesAMove) {
  const LanguageModel net;
  rig::tie(net, "head.weight", "embed.weight");
  rig::move_to(net, torch::kBFloat16);
  const int64_t count = rig::count_parameters(net);  // The shared matrix counts once.
  EXPECT_EQ(count, 40);
}

TEST(Docs, EvaluationRestoresTrainingMode) {
  auto net = make_mlp(0);
  const auto input = torch::randn({4, 8});
  auto predict = rig::evaluating([&](const torch::Tensor& x) { return net->forward(x); }, net);
  const auto output = predict(input);
  EXPECT_FALSE(output.requires_grad());
  EXPECT_TRUE(net->is_training());
}

TEST(Docs, MetricsAreWeightedBySamples) {
  const TempFolder folder;
  rig::Metrics metrics;
  metrics.add("loss", 1.0, 30);
  metrics.add("loss", 3.0, 10);
  const auto means = metrics.reduce();  // {"loss": 1.5}
  rig::EventLog events(folder / "events");
  events.add(means, /*step=*/1);
  EXPECT_DOUBLE_EQ(means.at("loss"), 1.5);
}

TEST(Docs, LoadingSkipsASubmodule) {
  const TempFolder folder;
  const LanguageModel trained;
  const LanguageModel net;
  rig::save(trained, folder / "model.safetensors");
  rig::load(net, folder / "model.safetensors", {.skip = {"head"}});
  EXPECT_TRUE(same(net->embed->weight, trained->embed->weight));
  EXPECT_FALSE(same(net->head->weight, trained->head->weight));
}

TEST(Docs, APoolServesAModelFromItsFile) {
  const TempFolder folder;
  auto net = make_mlp(0);
  const auto input = torch::randn({4, 8});
  const auto expected = net->forward(input).detach();
  rig::save(net, folder / "model.safetensors");
  rig::ModelPool pool({.device = torch::kCPU, .capacity_bytes = 64 << 20});
  const auto model = pool.add(net, folder / "model.safetensors");
  const auto output = model(input);  // Starts while the weights are being read.
  EXPECT_TRUE(same(output, expected));

  model.plan().save(folder / "plan.json");
  rig::write_pack(rig::TensorFile(folder / "model.safetensors"), folder / "model.pack",
                  rig::LoadPlan::load(folder / "plan.json"));
  EXPECT_EQ(rig::TensorFile(folder / "model.pack").format(), "pack");
}

TEST(Docs, AGroupLeavesItsBlockAndComesBack) {
  const nn::Linear first(8, 4);
  const nn::Linear second(4, 2);
  const auto weight = first->weight.detach().clone();
  const rig::Group group{first, second};
  const rig::GroupBatch batch = rig::group_to_batch(group);
  rig::release_group(group);
  rig::bind_group(group, batch.tensor);
  EXPECT_TRUE(same(first->weight, weight));
}

}  // namespace
