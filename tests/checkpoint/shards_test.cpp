// Each rank saves its own share of a sharded optimizer, and any number of ranks resume it.

#include "tests/support/ranks.h"

namespace {

// Some of its parameters leave ranks with short shards, or empty ones. All ranks have the same
// gradients, whose mean is exact, so that any number of them train alike.
struct ShardedRun {
  static std::vector<Tensor> fill(Bag& net, uint64_t seed, bool narrow, bool channels_last) {
    here::manual_seed(seed);
    const auto dtype = narrow ? torch::kBFloat16 : torch::kFloat;
    const auto layout =
        channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    return {net.parameter("kernel", here::randn({21, 3, 2, 2}, dtype).contiguous(layout)),
            net.parameter("bias", here::randn(21, dtype)),
            net.parameter("scale", here::randn({}, dtype))};
  }

  ShardedRun(uint64_t seed, const rig::OptimizerOptions& options, bool channels_last = true)
      : parameters(fill(net, seed, options.master_weights, channels_last)),
        adamw(parameters, 0.01),
        optimizer(adamw, options) {}

  void step(uint64_t index) {
    here::manual_seed(index);
    optimizer.zero_grad();
    for (const Tensor& p : parameters)
      (p * (12 * here::randint(-4, 5, p.sizes())).to(p.scalar_type())).sum().backward();
    optimizer.step();
  }

  // The moments, and the weights or their masters. Collective.
  Tensor state() const {
    const auto dict = optimizer.state_dict().toGenericDict();
    std::vector<Tensor> all;
    for (int64_t id = 0; id < std::ssize(parameters); ++id) {
      const auto own = dict.at("state").toGenericDict().at(id).toGenericDict();
      for (const char* name : {"exp_avg", "exp_avg_sq"}) all.push_back(own.at(name).toTensor());
      all.push_back(dict.contains("master_weights")
                        ? dict.at("master_weights").toGenericDict().at(id).toTensor()
                        : parameters[id].detach());
    }
    for (Tensor& tensor : all) tensor = tensor.flatten();
    return torch::cat(all);
  }

  Bag net;
  std::vector<Tensor> parameters;
  torch::optim::AdamW adamw;
  rig::Optimizer optimizer;
};

TEST(SavedShards, ResumeOnAnyNumberOfRanksAndInAnotherLayout) {
  const rig::World world;
  // Entry i has the ranks up to i.
  std::vector<rig::Communicator> teams;
  teams.reserve(world.size());
  for (int last = 0; last < world.size(); ++last)
    teams.push_back(world.split(world.rank() <= last ? 0 : 1));
  for (const bool masters : {false, true}) {
    ShardedRun unbroken(0, {.master_weights = masters});
    for (const uint64_t step : {1, 2, 3}) unbroken.step(step);
    for (int from = 0; from < world.size(); ++from) {
      const TempFolder own;
      const auto folder = common_run_folder(own);
      const auto sharded_on = [&](int team) {
        return rig::OptimizerOptions{
            .sharded = true, .communicator = teams[team], .master_weights = masters};
      };
      Tensor saved;
      if (world.rank() <= from) {
        ShardedRun run(0, sharded_on(from));
        for (const uint64_t step : {1, 2}) run.step(step);
        rig::Checkpoints(folder, {.communicator = teams[from]}, run.net, run.optimizer).save();
        saved = run.state();
      }
      for (int to = world.rank(); to < world.size(); ++to) {
        SCOPED_TRACE(c10::str(from + 1, " to ", to + 1, " ranks, masters ", masters));
        ShardedRun run(9, sharded_on(to), (from + to) % 3 != 0);
        rig::Checkpoints checkpoints(folder, {.communicator = teams[to]}, run.net, run.optimizer);
        EXPECT_TRUE(checkpoints.resume());
        const Tensor resumed = run.state();
        if (world.rank() <= from) {
          EXPECT_TRUE(same(resumed, saved));
        }
        run.step(3);
        EXPECT_TRUE(close(run.state(), unbroken.state()));
      }
      world.barrier();
    }
  }
}

TEST(SavedShards, EachRankWritesOnlyItsOwnAndAnUnshardedOptimizerReadsThemAll) {
  const rig::World world;
  const TempFolder own;
  const auto folder = common_run_folder(own);
  ShardedRun run(0, {.sharded = true});
  run.step(1);
  rig::Checkpoints(folder, run.net, run.optimizer).save();
  const rig::CheckpointInfo info = rig::list_checkpoints(folder).at(0);
  EXPECT_EQ(info.ranks, world.size());
  EXPECT_THAT(rig::load_tensors(info.path / "state.safetensors").keys(),
              testing::Each(testing::EndsWith(".step")));
  int64_t written = 0;
  for (const auto& item :
       rig::load_tensors(info.path / c10::str("rank-", world.rank(), ".safetensors")))
    written += item.key().starts_with("shard.") ? item->numel() : 0;
  int64_t kept = 0;
  for (const auto& entry : run.adamw.state())
    kept += 2 * dynamic_cast<torch::optim::AdamWParamState&>(*entry.second).exp_avg().numel();
  EXPECT_EQ(written, kept);

  for (const bool wrapped : {true, false}) {
    ShardedRun plain(9, {});
    rig::Checkpoints checkpoints(folder, plain.net);
    wrapped ? checkpoints.add("optimizer", plain.optimizer)
            : checkpoints.add("optimizer", plain.adamw);
    EXPECT_TRUE(checkpoints.resume());
    EXPECT_TRUE(same(plain.state(), run.state())) << wrapped;
  }
  world.barrier();
}

TEST(SavedShards, ARankThatCannotSeeTheFolderSendsItsOwn) {
  const TempFolder own;
  ShardedRun run(0, {.sharded = true});
  run.step(1);
  rig::Checkpoints(own / "run", run.net, run.optimizer).save();
  ShardedRun resumed(9, {.sharded = true});
  EXPECT_TRUE(rig::Checkpoints(common_run_folder(own), resumed.net, resumed.optimizer).resume());
  EXPECT_TRUE(same(resumed.state(), run.state()));
  rig::World().barrier();
}

TEST(SavedShards, OneThatIsLostSendsAllRanksBackToAnExactEarlierCheckpoint) {
  const rig::World world;
  const TempFolder own;
  const auto folder = common_run_folder(own);
  const auto train = [&](uint64_t seed) {
    auto net = make_mlp(seed, 201, 2);
    const auto model = rig::make_ddp(net);
    torch::optim::AdamW adamw(net->parameters(), 0.01);
    rig::Optimizer optimizer(adamw, {.sharded = true});
    rig::Ema ema(net, 0.5);
    int step = 0;
    rig::Checkpoints checkpoints(folder, {.background = true, .share_unchanged = true}, net,
                                 optimizer, ema);
    checkpoints.track("step", step);
    here::manual_seed(seed + world.rank());
    checkpoints.resume();
    EXPECT_EQ(step, seed == 0 ? 0 : 2);
    while (step++ < 3) {
      optimizer.zero_grad();
      model(here::randn({4, 8})).sin().sum().backward();
      optimizer.step();
      ema.update();
      checkpoints.save();
    }
    checkpoints.wait();
    return torch::cat({net->parameters()[2].detach(), rig::state_dict(ema.averages())["2.weight"]});
  };
  const Tensor unbroken = train(0);
  if (world.rank() == 1) std::filesystem::remove(folder / "checkpoint-000003/rank-1.json");
  world.barrier();
  const Warnings warnings;
  EXPECT_TRUE(same(train(50), unbroken));
  world.barrier();
}

}  // namespace
