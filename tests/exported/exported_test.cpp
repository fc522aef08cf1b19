// A stored program with the rest of torchrig, on any device, against its twin in C++.

#include <future>

#include "tests/exported/fuzzer.h"

namespace {

// The model of stored/make.py.
struct TwinBlockImpl : nn::Module {
  Tensor forward(const Tensor& x) { return x + drop(norm(fc(x)).tanh()); }
  nn::Linear fc = register_module("fc", nn::Linear(8, 8));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(8));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.25));
};
TORCH_MODULE(TwinBlock);

struct TwinImpl : nn::Module {
  explicit TwinImpl(const std::filesystem::path& path = stored_program()) {
    rig::tie(*this, "head.weight", "embed.weight");
    rig::load(*this, path);
    rig::move_to(*this, here::device());
  }

  Tensor forward(const Tensor& tokens) {
    const int64_t rows = tokens.size(0);
    Tensor x = embed(tokens) + here::arange(8.0) * here::full(8, 0.125).cos() +
               here::arange(rows).unsqueeze(1) / rows;
    x = x / x.detach().abs().mean();
    return head(blocks->forward(rows > 4 ? x.sin() : x.cos()));
  }

  nn::Embedding embed = register_module("embed", nn::Embedding(10, 8));
  nn::Sequential blocks = register_module("blocks", nn::Sequential(TwinBlock(), TwinBlock()));
  nn::Linear head = register_module("head", nn::Linear(8, 10));
};
TORCH_MODULE(Twin);

rig::Exported program_here(const std::string& version = "2.14") {
  return here::placed(rig::load_exported(stored_program(version)));
}

Tensor some_tokens(int64_t count) {
  return (torch::arange(count) * 7 % 10).to(here::device());
}

// With the same dropout for the same number of rows.
Tensor learn_from(auto& net, rig::Optimizer& optimizer, int64_t rows) {
  here::manual_seed(rows);
  optimizer.zero_grad();
  const Tensor output = c10::IValue(net(some_tokens(rows))).toTensor();
  output.square().mean().backward();
  optimizer.step();
  return output;
}

TEST(Exported, FromEachVersionOfPyTorchTrainsAndEvaluatesAsItsTwin) {
  for (const std::string version : {"2.11", "2.12", "2.13", "2.14"}) {
    SCOPED_TRACE(version);
    auto net = program_here(version);
    Twin twin(stored_program(version));
    EXPECT_EQ(rig::count_parameters(net), rig::count_parameters(twin));
    EXPECT_THAT(rig::summary(net), HasSubstr("BatchNorm1d"));
    torch::optim::SGD ours(rig::parameters(net), 0.1);
    torch::optim::SGD theirs(rig::parameters(twin), 0.1);
    rig::Optimizer first(ours);
    rig::Optimizer second(theirs);
    for (const int64_t rows : {3, 9})
      EXPECT_TRUE(close(learn_from(net, first, rows), learn_from(twin, second, rows)));
    EXPECT_TRUE(same_state(net, twin, 1e-5));
    const rig::Evaluation scope(net, twin);
    EXPECT_TRUE(close(net(some_tokens(5)).toTensor(), twin(some_tokens(5))));
  }
}

TEST(Exported, FromOurExporterHasItsMethodsModesAndGradientsOfGradients) {
  auto net =
      here::placed(rig::load_exported(std::filesystem::path(STORED_PROGRAMS) / "ours-1.pt2"));
  const Tensor positions = here::arange(6.0).view({3, 2}) / 4;
  const Tensor measured = here::full(6, 0.5).view({3, 2});
  const Tensor energy = net(positions.requires_grad_()).toTensor().sum();
  const Tensor forces =
      -torch::autograd::grad({energy}, {positions}, {}, true, /*create_graph=*/true)[0];
  torch::mse_loss(forces, measured).backward();

  const Tensor stiffness = (here::arange(2.0) + 1).requires_grad_();
  const Tensor right = -6 * stiffness.pow(3) * positions.detach().square();
  torch::mse_loss(right, measured).backward();
  EXPECT_TRUE(close(forces, right));
  EXPECT_TRUE(close(net->parameters()[0].grad(), stiffness.grad()));
  const rig::ExportedMethod shifted = net->method("shifted");
  EXPECT_TRUE(close(shifted(positions).toTensor(), positions + stiffness));
  net->eval();
  EXPECT_TRUE(close(shifted(positions).toTensor(), positions + (2 * stiffness) + 3));
}

TEST(Exported, FollowsAMoveAfterItHasRun) {
  auto net = rig::load_exported(stored_program());
  net->eval();
  const Tensor before = net(torch::arange(6)).toTensor();
  rig::move_to(net, here::device());
  const Tensor after = net(here::arange(6)).toTensor();
  EXPECT_EQ(after.device(), here::device());
  EXPECT_TRUE(close(after, before));
}

TEST(Exported, ResumesWithAnAverageBitForBit) {
  const TempFolder folder;
  const auto train = [&](const char* name, int64_t last) {
    auto net = program_here();
    net->recompute("blocks");
    torch::optim::AdamW adamw(rig::parameters(net), 0.01);
    rig::Optimizer optimizer(adamw);
    rig::Ema ema(net, 0.5);
    int64_t rows = 3;
    rig::Checkpoints checkpoints(folder / name, net, optimizer, ema);
    checkpoints.track("rows", rows);
    checkpoints.resume();
    for (; rows < last; ++rows) {
      learn_from(net, optimizer, rows);
      ema.update();
    }
    checkpoints.save();
    const auto averaged = ema.apply();
    const rig::Evaluation scope(net);
    return net(some_tokens(6)).toTensor();
  };
  const Tensor halfway = train("broken", 5);
  const Tensor unbroken = train("unbroken", 8);
  EXPECT_FALSE(same(halfway, unbroken));
  EXPECT_TRUE(same(train("broken", 8), unbroken));
}

TEST(Exported, TrainsOnlyAnAdapter) {
  SKIP_ON_A_DEVICE("the docs quote it");
  auto net = program_here();
  for (const auto& weight : net->parameters()) weight.requires_grad_(false);
  auto& layer = net->submodule("blocks.0.fc");
  const auto a = layer.register_parameter("lora_a", torch::randn({2, 8}));
  const auto b = layer.register_parameter("lora_b", torch::zeros({8, 2}));
  net->parametrize("blocks.0.fc.weight", [a, b](const auto& weight) { return weight + b.mm(a); });
  net(some_tokens(6)).toTensor().square().sum().backward();
  EXPECT_EQ(rig::count_parameters(net, rig::Only::Trainable), 32);
  EXPECT_GT(b.grad().norm().item<double>(), 0);

  torch::optim::SGD(net->parameters(), 0.001).step();
  net->eval();
  const Tensor tuned = net(some_tokens(6)).toTensor();
  const TempFolder folder;
  net->merge_parametrizations();
  rig::save(net, folder / "model.safetensors");
  Twin twin(folder / "model.safetensors");
  twin->eval();
  EXPECT_TRUE(close(twin(some_tokens(6)), tuned));
}

TEST(Exported, IsPooledWithNoWeightsInMemory) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const std::filesystem::path path = stored_program();
  const auto model = pool.add(rig::load_exported(path, {.load_weights = false}), path);
  Twin twin;
  twin->eval();
  for (int64_t rows = 3; rows < 7; ++rows) {
    EXPECT_TRUE(close(model(some_tokens(rows)).toTensor(), twin(some_tokens(rows))));
    model.evict();
  }
}

TEST(Exported, TakesCallsFromSeveralThreads) {
  auto net = program_here();
  Twin twin;
  net->eval();
  twin->eval();
  std::vector<std::future<Tensor>> outputs;
  for (int64_t rows = 2; rows < 8; ++rows) {
    outputs.push_back(std::async(std::launch::async, [&net, tokens = some_tokens(rows)] {
      const c10::InferenceMode inference;
      for (int i = 0; i < 20; ++i) net(tokens);
      return net(tokens).toTensor();
    }));
  }
  for (int64_t rows = 2; rows < 8; ++rows)
    EXPECT_TRUE(close(outputs[rows - 2].get(), twin(some_tokens(rows))));
}

// Counts the bytes that LibTorch's CPU allocator holds for this thread.
class HeldBytes : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*place*/, int64_t change, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    peak = std::max(peak, now += change);
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t now = 0;
  int64_t peak = 0;
};

TEST(Exported, FreesEachValueAfterItsLastUseAndKeepsLessWhenRecomputed) {
  SKIP_ON_A_DEVICE("it counts the CPU's memory");
  auto net = program_here();
  const Tensor tokens = some_tokens(500);
  const int64_t activation = tokens.numel() * 8 * 4;
  const auto measure = [&] {
    const auto held = std::make_shared<HeldBytes>();
    const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, held);
    const c10::IValue output = net(tokens);
    return std::pair(held->now / activation, held->peak / activation);
  };
  const int64_t kept = measure().first;
  net->recompute("blocks");
  EXPECT_LE(measure().first, kept - 4);
  const rig::Evaluation scope(net);
  EXPECT_THAT(measure(), testing::Pair(1, testing::Le(3)));
}

TEST(DamagedPrograms, AreLoadedOrRefusedWithAnError) {
  ProgramFuzzer fuzzer(1);
  ASSERT_TRUE(fuzzer.try_one(/*damage=*/false));
  int refused = 0;
  for (int i = 0; i < 300; ++i) refused += fuzzer.try_one() ? 0 : 1;
  EXPECT_GT(refused, 100);
}

}  // namespace
