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

TEST(Docs, InAWorldOfOneAFullyShardedModelIsAnOrdinaryOne) {
  const rig::World world({.device_type = torch::kCPU});
  auto net = make_mlp(0, 8);
  auto model = rig::fully_shard(net);
  torch::optim::AdamW adamw(net->parameters(), 1e-4);
  rig::Optimizer optimizer(adamw);
  const auto scope = model.gather(net[0]);
  torch::nn::init::eye_(net[0]->parameters()[0]);
  EXPECT_TRUE(same(net->parameters()[0], torch::eye(8)));
}

TEST(Docs, AModelIsShardedAsItIsBuilt) {
  const rig::World world({.device_type = torch::kCPU});
  const auto model =
      rig::fully_shard([] { return nn::Sequential(nn::Linear(8, 4096), nn::Linear(4096, 2)); });
  EXPECT_THAT(model(torch::ones({3, 8})).sizes(), ElementsAre(3, 2));
}

TEST(Docs, AModelIsShardedWithinEachHost) {
  const rig::World world({.device_type = torch::kCPU});
  const auto net = make_mlp(0);
  const int ranks_per_host = 8;
  const auto host = world.split(world.rank() / ranks_per_host);
  const auto model = rig::fully_shard(net, host);
  EXPECT_TRUE(same(model(torch::ones({1, 8})), make_mlp(0)->forward(torch::ones({1, 8}))));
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

TEST(Docs, MasterWeightsAddUpSmallSteps) {
  const nn::Linear net(8, 2);
  net->bias.detach().fill_(1);
  rig::move_to(net, torch::kBFloat16);
  torch::optim::AdamW adamw(net->parameters(), 1e-3);
  rig::Optimizer optimizer(adamw, {.master_weights = true});
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    net->bias.sum().backward();
    optimizer.step();
  }
  // Below 1, bfloat16 has a number every 1 / 256.
  EXPECT_EQ(net->bias[0].item<double>(), 1 - 3.0 / 256);
}

TEST(Docs, AModuleHasItsAveragesForAScope) {
  const TempFolder folder;
  auto net = make_mlp(0);
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  net->forward(torch::ones({1, 8})).sum().backward();
  rig::Ema ema(net, 0.999);

  optimizer.step();
  ema.update();

  {
    const auto scope = ema.apply();  // The module has the averages until the scope ends.
    rig::save(net, folder / "averaged.safetensors");
  }
  const auto loaded = make_mlp(1);
  rig::load(loaded, folder / "averaged.safetensors");
  EXPECT_TRUE(same_state(loaded, ema.averages()));
  EXPECT_FALSE(same_state(loaded, net));
}

TEST(Docs, NamedPartsResumeInAnyOrder) {
  const TempFolder folder;
  const auto actor = make_mlp(0);
  const auto critic = make_mlp(1);
  {
    rig::Checkpoints checkpoints(folder / "run");
    checkpoints.add("actor", actor);
    checkpoints.add("critic", critic);
    checkpoints.resume();
    checkpoints.save();
  }
  const auto resumed = make_mlp(2);
  rig::Checkpoints checkpoints(folder / "run");
  checkpoints.add("critic", resumed);
  EXPECT_TRUE(checkpoints.resume());
  EXPECT_TRUE(same_state(resumed, critic));
}

TEST(Docs, TheBestCheckpointStays) {
  const TempFolder folder;
  const nn::Linear net(8, 2);
  rig::Checkpoints checkpoints(folder / "run", {.keep = 1, .best = {.metric = "loss"}}, net);
  for (const double loss : {0.75, 0.25, 0.5}) {
    net->bias.detach().fill_(loss);
    checkpoints.save({{"loss", loss}});
  }
  if (const auto best = checkpoints.best()) checkpoints.load_weights(best->path);
  EXPECT_EQ(net->bias[0].item<double>(), 0.25);

  const std::vector<rig::CheckpointInfo> all = rig::list_checkpoints(folder / "run");
  checkpoints.resume_from(all.back().path);
  EXPECT_EQ(all.size(), 2U);
  EXPECT_EQ(net->bias[0].item<double>(), 0.5);
}

TEST(Docs, AnAdapterIsSavedWithoutItsBase) {
  const TempFolder folder;
  const auto net = make_mlp(0, 4096);
  net->parameters()[0].requires_grad_(false);
  rig::Checkpoints checkpoints(folder / "run", {.share_unchanged = true}, net);
  checkpoints.save();
  checkpoints.save();
  EXPECT_TRUE(
      std::ranges::any_of(std::filesystem::directory_iterator(folder / "run/checkpoint-000002"),
                          [](const auto& file) { return file.hard_link_count() == 2; }));

  rig::save(net, folder / "adapter.safetensors", {.only = rig::Only::Trainable});
  rig::load(net, folder / "adapter.safetensors", {.only = rig::Only::Trainable});
  EXPECT_EQ(rig::load_tensors(folder / "adapter.safetensors").size(), 3U);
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

struct Texts {
  torch::Tensor tokens;
  torch::Tensor mask;
};
auto device_parts(Texts& batch) {
  return std::tie(batch.tokens, batch.mask);
}

TEST(Docs, BatchesByLengthArePadded) {
  const std::vector<torch::Tensor> texts{torch::ones(600), torch::ones(3), torch::ones(500)};
  const auto pad = [](const std::vector<torch::Tensor>& samples) {
    const auto tokens = torch::nn::utils::rnn::pad_sequence(samples, /*batch_first=*/true);
    return Texts{tokens, tokens != 0};
  };
  const auto length = [&](size_t i) { return texts[i].size(0); };
  auto loader = rig::make_loader(
      texts, pad, {.shuffle = true, .sampler = rig::length_sampler(length, /*max_tokens=*/1024)});
  std::vector<int64_t> tokens;
  for (const Texts& batch : loader) tokens.push_back(batch.mask.sum().item<int64_t>());
  EXPECT_THAT(tokens, testing::UnorderedElementsAre(600, 503));
}

struct Records {
  std::ifstream file;
  std::optional<torch::Tensor> next() {
    float value = 0;
    return file >> value ? std::optional(torch::tensor(value)) : std::nullopt;
  }
  c10::IValue state_dict() { return static_cast<int64_t>(file.tellg()); }
  void load_state_dict(const c10::IValue& state) { file.seekg(state.toInt()); }
};

TEST(Docs, AFileOfRecordsIsAStream) {
  const TempFolder folder;
  const auto path = folder / "records.txt";
  std::ofstream(path) << "1\n2\n3\n";
  const auto open = [&](const rig::StreamShard&) { return Records{std::ifstream(path)}; };
  auto loader = rig::make_stream_loader(open, {.batch_size = 32}, {.shuffle_buffer = 10'000});
  EXPECT_EQ(loader.begin()->sum().item<float>(), 6);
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

TEST(Docs, AFrozenProgramNeedsNoScope) {
  const TempFolder folder;
  std::filesystem::copy(STORED_PROGRAMS "/net-2.14.pt2", folder / "model.pt2");
  const auto net = rig::load_exported(folder / "model.pt2")->freeze();
  EXPECT_FALSE(net(torch::arange(3)).toTensor().requires_grad());
}

TEST(Docs, EachRowGetsTheHeadOfItsVariant) {
  const TempFolder folder;
  const auto input = torch::randn({4, 8});
  const auto answer_with_head = [&](const char* name, double bias) {
    auto tuned = make_mlp(0);
    for (const auto& weight : tuned[0]->parameters()) weight.requires_grad_(false);
    tuned->parameters().back().detach().fill_(bias);
    std::filesystem::create_directory(folder / name);
    rig::save(tuned, folder / name / "model.safetensors", {.only = rig::Only::Trainable});
    return tuned->forward(input).detach();
  };
  const auto of_acme = answer_with_head("acme", 1);
  const auto of_globex = answer_with_head("globex", 2);
  auto net = make_mlp(0);
  const auto of_base = net->forward(input).detach();
  rig::save(net, folder / "base.safetensors");

  rig::ModelPool pool({.capacity_bytes = 64 << 20});
  const auto base = pool.add(net, folder / "base.safetensors");
  const auto acme = pool.add_variant(base, folder / "acme");
  const auto globex = pool.add_variant(base, folder / "globex");
  const auto output = acme(input);
  EXPECT_TRUE(close(output, of_acme));

  const auto& four_rows = input;
  const auto outputs = rig::call_mixed(std::vector{acme, acme, base, globex}, four_rows);
  EXPECT_TRUE(close(outputs, torch::stack({of_acme[0], of_acme[1], of_base[2], of_globex[3]})));
}

TEST(Docs, ATrainedAdapterIsSavedAndLoaded) {
  const TempFolder folder;
  std::filesystem::create_directory(folder / "models");
  std::filesystem::copy(STORED_PROGRAMS "/net-2.14.pt2", folder / "models/base.pt2");
  const auto tokens = torch::arange(3);
  auto net = rig::load_exported(folder / "models/base.pt2");
  net->add_lora({.target_modules = {"fc"}, .r = 4});
  torch::optim::AdamW adamw(rig::parameters(net, rig::Only::Trainable), 1e-3);
  net->eval();
  const auto untrained = net(tokens).toTensor();
  untrained.square().sum().backward();
  adamw.step();
  net->save_lora(folder / "models/acme");

  auto tuned = rig::load_exported(folder / "models/base.pt2");
  tuned->load_lora(folder / "models/acme");
  tuned->eval();
  EXPECT_TRUE(same(tuned(tokens).toTensor(), net(tokens).toTensor()));
  EXPECT_FALSE(same(tuned(tokens).toTensor(), untrained));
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
