// A fully sharded model is built, loaded, saved and resumed without any rank having all of it.

#include "tests/sharding/sharded.h"

namespace {

// It has a tie, a frozen weight, a scalar, a kernel that is channels last, and buffers.
struct Assorted : nn::Module {
  explicit Assorted(uint64_t seed) {
    here::manual_seed(seed);
    first = register_module("first", nn::Linear(8, 70));
    norm = register_module("norm", nn::BatchNorm1d(70));
    middle = register_module("middle", nn::Linear(70, 70));
    again = register_module("again", nn::Linear(70, 70));
    kernel = register_parameter(
        "kernel", torch::randn({3, 70, 2, 2}).contiguous(at::MemoryFormat::ChannelsLast));
    scale = register_parameter("scale", torch::rand({}));
    rig::tie(*this, "again.weight", "middle.weight");
    first->weight.requires_grad_(false);
  }
  Tensor forward(const Tensor& x) {
    const Tensor y =
        again(torch::dropout(middle(norm(first(x).tanh())), 0.1, is_training()).tanh());
    return y.mm(kernel.sum({2, 3}).t()) * scale;
  }

  nn::Linear first = nullptr;
  nn::BatchNorm1d norm = nullptr;
  nn::Linear middle = nullptr;
  nn::Linear again = nullptr;
  Tensor kernel;
  Tensor scale;
};

std::shared_ptr<Assorted> assorted(uint64_t seed) {
  return here::placed(std::make_shared<Assorted>(seed));
}

std::string contents_of_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(ShardedFiles, SaveWritesTheFileThatAWholeModuleWould) {
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const auto net = assorted(0);
  const auto whole = assorted(0);
  const auto model = rig::fully_shard(net, kSmallBlocks);
  const rig::SaveOptions turned{.transpose = {"first.weight"}, .dtype = torch::kBFloat16};
  for (const std::string name : {"plain.safetensors", "turned.safetensors", "turned.pt"}) {
    const rig::SaveOptions options = name.starts_with("plain") ? rig::SaveOptions() : turned;
    rig::save(net, folder / name, options);
    rig::save(whole, own / name, options);
    if (name.ends_with(".pt")) {
      EXPECT_TRUE(same(rig::load_tensors(folder / name)["first.weight"],
                       rig::load_tensors(own / name)["first.weight"]));
    } else {
      EXPECT_EQ(contents_of_file(folder / name), contents_of_file(own / name));
    }
  }
  EXPECT_THAT(error_of([&] { rig::save(net, folder / "model.txt"); }),
              HasSubstr("its extension names no format"));
}

TEST(ShardedFiles, AModuleWithoutMemoryIsShardedAndThenLoaded) {
  const TempFolder folder;
  const auto whole = assorted(0);
  rig::save(whole, folder / "plain.safetensors");
  rig::save(whole, folder / "turned.pt", {.transpose = {"first.weight"}, .dtype = torch::kDouble});
  for (const bool turned : {false, true}) {
    const auto net = [] {
      const rig::SkipInit scope;
      return std::make_shared<Assorted>(1);
    }();
    const auto model = rig::fully_shard(net, kSmallBlocks);
    EXPECT_THAT(error_of([&] { return model(rows_of_step(0)); }),
                AllOf(HasSubstr("\"first.bias\" has no values"), HasSubstr("load()")));
    EXPECT_THAT(error_of([&] { rig::save(net, folder / "none.pt"); }), HasSubstr("has no values"));
    turned ? rig::load(net, folder / "turned.pt", {.transpose = {"first.weight"}})
           : rig::load(net, folder / "plain.safetensors");
    EXPECT_TRUE(same_whole_state(net, whole));
  }
}

TEST(ShardedFiles, AWeightWithoutValuesGetsThemInTheScope) {
  const auto net = [] {
    const rig::SkipInit scope;
    return nn::Linear(8, 3);
  }();
  const auto model = rig::fully_shard(net);
  {
    const auto scope = model.gather();
    nn::init::zeros_(net->weight);
    nn::init::zeros_(net->bias[0]);
    EXPECT_THAT(error_of([&] { rig::save(net, "unwritten.pt"); }), HasSubstr("has no values"));
  }
  EXPECT_THAT(error_of([&] { return model(rows_of_step(0)); }),
              HasSubstr("\"bias\" has no values"));
  {
    const auto scope = model.gather();
    nn::init::ones_(net->bias);
  }
  EXPECT_TRUE(same(model(here::ones({1, 8})), here::ones({1, 3})));
}

TEST(ShardedFiles, AFileThatOneRankLacksFailsAllAndChangesNothing) {
  const TempFolder folder;
  if (rig::World().rank() != 1) rig::save(assorted(1), folder / "model.pt");
  const auto net = assorted(0);
  const auto model = rig::fully_shard(net);
  EXPECT_THAT(error_of([&] { return rig::load(net, folder / "model.pt"); }), HasSubstr("model.pt"));
  EXPECT_TRUE(same_whole_state(net, assorted(0)));
}

TEST(ShardedFiles, AStateDictGoesInWholeOrFromAnotherShardedModule) {
  const auto net = assorted(0);
  const auto other = assorted(2);
  const auto model = rig::fully_shard(net);
  static_cast<void>(rig::fully_shard(other));  // The shares outlive their wrapper.
  rig::load_state_dict(net, rig::state_dict(assorted(1)));
  EXPECT_TRUE(same_whole_state(net, assorted(1)));
  rig::load_state_dict(net, rig::state_dict(other));
  EXPECT_TRUE(same_whole_state(net, assorted(2)));
}

TEST(ShardedFiles, AModuleThatIsCutAsItIsBuiltHasRankZerosUnshardedValues) {
  Tensor loose;
  const auto build = [&](uint64_t seed) {
    auto net = std::make_shared<Assorted>(seed);
    loose = torch::randn({70, 70}, torch::requires_grad());
    for (const char* name : {"a", "b", "c"}) net->register_module(name, nn::Linear(70, 90));
    // Coming back to weights, as a pass over all layers does.
    const torch::NoGradGuard no_grad;
    net->middle->weight.mul_(0.5).add_(net->named_parameters()["a.weight"].slice(0, 20));
    nn::init::orthogonal_(net->named_parameters()["b.weight"]);
    return net;
  };
  const int rank = rig::World().rank();
  const auto expected = here::placed(build(0));
  const Tensor expected_loose = loose;
  build(rank);
  const Tensor next_draw = torch::rand(3);
  const auto model = rig::fully_shard([&] { return build(rank); }, kSmallBlocks);
  EXPECT_TRUE(same(torch::rand(3), next_draw));
  EXPECT_TRUE(same_whole_state(model, expected));
  EXPECT_TRUE(same(loose, expected_loose));
}

TEST(ShardedFiles, TheFunctionThatBuildsMayFreezeLayersAndLoadThem) {
  const TempFolder folder;
  const auto build = [](uint64_t seed) {
    torch::manual_seed(seed);
    nn::Sequential net;
    for (int layer = 0; layer < 4; ++layer) {
      net->push_back(nn::Linear(70, 70));
      net[layer]->parameters()[0].requires_grad_(false);
    }
    return net;
  };
  rig::save(build(1), folder / "net.safetensors");
  const auto model = rig::fully_shard(
      [&] {
        auto net = build(0);
        EXPECT_THAT(error_of<c10::Error>([&] { return net->parameters()[0].data_ptr(); }),
                    HasSubstr("has cut this weight"));
        rig::load(net, folder / "net.safetensors");
        return net;
      },
      kSmallBlocks);
  EXPECT_TRUE(same_whole_state(model, build(1)));
}

// Goes on from the folder's checkpoint, if it has one, up to step 4, and saves at step `save_at`.
template <typename Run>
Tensor continue_run(Run&& run, const std::filesystem::path& folder, int64_t save_at,
                    const rig::CheckpointOptions& options = {}) {
  rig::Ema ema(run.net, 0.5);
  int64_t step = 0;
  rig::Checkpoints checkpoints(folder, options, run.net, run.optimizer, ema);
  checkpoints.track("step", step);
  checkpoints.resume();
  while (step < 4) {
    run.step(step++);
    ema.update();
    if (step == save_at) checkpoints.save();
  }
  checkpoints.wait();
  std::vector<Tensor> all;
  for (const rig::ModuleView& module : {rig::ModuleView(run.net), ema.averages()}) {
    for (const auto& item : whole_state(module)) all.push_back(item->flatten().to(torch::kFloat));
  }
  return torch::cat(all);
}

TEST(ShardedFiles, AResumedRunIsBitIdenticalAndGoesOnUnderDdpAndBack) {
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const Tensor unbroken =
      continue_run(sharded_trainee(assorted(0)), folder, 2, {.background = true});
  EXPECT_TRUE(same(continue_run(sharded_trainee(assorted(1)), folder, 0), unbroken));
  EXPECT_TRUE(close(continue_run(replicated_trainee(assorted(2)), folder, 3), unbroken));
  EXPECT_TRUE(close(continue_run(sharded_trainee(assorted(3)), folder, 0), unbroken));
  rig::World().barrier();
}

TEST(ShardedFiles, OnlyTheFirstTeamStoresItsSharesAndAnyLayoutResumesThem) {
  const rig::World world;
  if (world.size() % 2 != 0) GTEST_SKIP() << "it needs two equal teams";
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const auto in_teams = [&](uint64_t seed) {
    const auto net = assorted(seed);
    return Trainee(net, rig::fully_shard(net, world.split(world.rank() % 2), kSmallBlocks));
  };
  const Tensor unbroken = continue_run(in_teams(0), folder, 2);
  const auto last_file =
      folder / "checkpoint-000001" / c10::str("rank-", world.size() - 1, ".safetensors");
  for (const rig::TensorInfo& tensor : rig::TensorFile(last_file).tensors())
    EXPECT_THAT(tensor.name, testing::Not(HasSubstr("exp_avg")));
  EXPECT_TRUE(same(continue_run(in_teams(1), folder, 0), unbroken));
  EXPECT_TRUE(close(continue_run(sharded_trainee(assorted(2)), folder, 3), unbroken));
  EXPECT_TRUE(close(continue_run(in_teams(3), folder, 0), unbroken));
  world.barrier();
}

TEST(ShardedFiles, ACheckpointOpensAsOneFileOfWholeTensorsWithItsTies) {
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const auto net = assorted(0);
  const auto model = rig::fully_shard(net);
  rig::Checkpoints(folder, {}, net).save();
  const auto saved = rig::load_tensors(folder / "checkpoint-000001");
  const auto expected = rig::state_dict(assorted(0));
  EXPECT_EQ(saved.keys(), expected.keys());
  for (const auto& item : expected) EXPECT_TRUE(same(saved[item.key()], *item)) << item.key();
  EXPECT_TRUE(saved["again.weight"].is_same(saved["middle.weight"]));
  rig::World().barrier();
}

}  // namespace
