// One side of bench_train.py: bench train WORK MODE STEPS. peers/train.py does the same work,
// except for "lengths" and "activations".

#include <iostream>
#include <thread>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/device.h"
#include "benchmarks/measure.h"
#include "benchmarks/sides.h"
#include "examples/digits/net.h"
#include "examples/models/gpt2.h"
#include "examples/models/resnet.h"

namespace bench_train {

namespace {

namespace nn = torch::nn;

struct BlockImpl : nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    const auto heads = qkv(norm1(x)).unflatten(2, {3, 4, 64}).permute({2, 0, 3, 1, 4}).unbind();
    x = x + proj(torch::scaled_dot_product_attention(heads[0], heads[1], heads[2])
                     .transpose(1, 2)
                     .flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }
  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({256})));
  nn::Linear qkv = register_module("qkv", nn::Linear(256, 768));
  nn::Linear proj = register_module("proj", nn::Linear(256, 256));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({256})));
  nn::Linear up = register_module("up", nn::Linear(256, 1024));
  nn::Linear down = register_module("down", nn::Linear(1024, 256));
};
TORCH_MODULE(Block);

struct Work {
  nn::Sequential net;
  std::vector<int64_t> input;
  int64_t classes;
  bool takes_tokens = false;
};

nn::Sequential mlp(int64_t in, int64_t hidden, int64_t out) {
  return nn::Sequential(nn::Linear(in, hidden), nn::ReLU(), nn::Linear(hidden, hidden), nn::ReLU(),
                        nn::Linear(hidden, out));
}

Work make_work(const std::string& name) {
  if (name == "mlp") return {mlp(784, 256, 10), {64, 784}, 10};
  if (name == "wide") return {mlp(1024, 2048, 1024), {32, 1024}, 1024};
  if (name == "blocks") {
    nn::Sequential net;
    for (int block = 0; block < 8; ++block)
      net->extend(*nn::Sequential(nn::Linear(1024, 4096), nn::ReLU(), nn::Linear(4096, 1024)));
    return {net, {64, 1024}, 1024};
  }
  if (name == "resnet18") return {nn::Sequential(ResNet(18)), {8, 3, 224, 224}, 1000};
  if (name == "cnn") return {nn::Sequential(DigitNet(8, 8, 10)), {32, 1, 8, 8}, 10};
  if (name == "cnn28") return {nn::Sequential(DigitNet(28, 28, 10)), {32, 1, 28, 28}, 10};
  if (name == "gpt2") {
    const Gpt2Config config{.dropout = 0};
    return {nn::Sequential(Gpt2(config), nn::Flatten(nn::FlattenOptions().start_dim(0).end_dim(1))),
            {2, 256},
            config.vocabulary,
            true};
  }
  return {
      nn::Sequential(Block(), Block(), Block(), Block(), nn::Flatten(), nn::Linear(32 * 256, 10)),
      {4, 32, 256},
      10};
}

// A language model on sequences of random lengths. Gives the largest memory in each quarter of
// them.
nlohmann::json varying_lengths(int64_t steps) {
  const Gpt2Config config{.vocabulary = 4096, .width = 96, .heads = 2, .layers = 2};
  Gpt2 net(config);
  const auto model = rig::make_ddp(net);
  torch::optim::AdamW adamw(net->parameters(), 1e-4);
  rig::Optimizer optimizer(adamw);
  std::array<double, 4> quarters{};
  for (int64_t i = 0; i < steps; ++i) {
    const auto tokens = torch::randint(
        config.vocabulary, {1, torch::randint(4, 400, {}).item<int64_t>()}, torch::kLong);
    optimizer.zero_grad();
    torch::cross_entropy_loss(model(tokens).flatten(0, 1), tokens.flatten()).backward();
    optimizer.step();
    quarters[4 * i / steps] = std::max(quarters[4 * i / steps], memory_mib("VmRSS"));
  }
  return {{"quarters_mib", quarters}};
}

// The memory that a pass of distilgpt2's blocks holds for backward, and the most that it has in
// use.
nlohmann::json activations(bool recompute, int64_t tokens) {
  Gpt2Body body(Gpt2Config{.dropout = 0, .recompute = recompute});
  const auto input = torch::zeros({1, tokens}, torch::kLong);
  const auto in_use = [] {
    rig::release_cached_memory();
    return memory_mib("VmRSS");
  };
  body(input).sum().backward();  // Makes the gradients, which later passes only add to.
  const double before = in_use();
  reset_peak_memory();
  const auto loss = body(input).sum();
  const double held = in_use() - before;
  loss.backward();
  return {{"held_mib", held}, {"peak_mib", memory_mib("VmHWM") - before}};
}

}  // namespace

int run(char** argv) {
  const rig::World world({.device_type = wanted_device_type()});
  const std::string mode = argv[2];
  const int64_t steps = std::stoll(argv[3]);
  if (std::string(argv[1]) == "lengths") {
    rig::rank_zero_print(varying_lengths(steps));
    return 0;
  }
  if (std::string(argv[1]) == "activations") {
    rig::rank_zero_print(activations(mode == "recompute", steps));
    return 0;
  }
  if (std::string(argv[1]) == "idle") {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    world.barrier();
    rig::rank_zero_print("{}");
    return 0;
  }
  Work work{};
  const auto build = [&] {
    work = make_work(argv[1]);
    torch::manual_seed(0);
    for (const auto& p : rig::parameters(work.net)) p.detach().normal_(0, 0.02);
    return work.net;
  };
  std::function<torch::Tensor(const torch::Tensor&)> model;
  if (mode == "fully") {
    model = rig::fully_shard(build);
  } else {
    rig::move_to(build(), world.device());
  }
  // Fresh labels at each step keep the loss, and so the gradients, far from zero.
  torch::manual_seed(1 + world.rank());
  auto inputs =
      work.takes_tokens ? torch::randint(work.classes, work.input) : torch::randn(work.input);
  const int64_t rows = work.takes_tokens ? inputs.numel() : inputs.size(0);
  const auto labels = torch::randint(work.classes, {1009, rows}).to(world.device()).unbind();
  inputs = inputs.to(world.device());
  if (std::string(argv[1]) == "resnet18") {
    inputs = inputs.contiguous(torch::MemoryFormat::ChannelsLast);
    for (const auto& p : work.net->parameters()) {
      if (p.dim() == 4) p.set_data(p.detach().contiguous(torch::MemoryFormat::ChannelsLast));
    }
  }

  if (mode != "alone" && mode != "fully")
    model = rig::make_ddp(work.net,
                          {.sync_batch_norm = mode != "local-bn", .broadcast_buffers = false});
  torch::optim::AdamW adamw(rig::parameters(work.net), 1e-4);
  rig::Optimizer optimizer(adamw, {.sharded = mode == "sharded"});
  const int64_t warm_up = std::max<int64_t>(3, steps / 5);
  int64_t done = 0;
  double early_loss = 0;
  const auto step = [&] {
    optimizer.zero_grad();
    const auto logits = model ? model(inputs) : work.net->forward(inputs);
    const auto loss = torch::cross_entropy_loss(logits, labels[done % labels.size()]);
    loss.backward();
    optimizer.step();
    if (++done == std::min<int64_t>(10, warm_up)) early_loss = loss.item<double>();
  };
  for (int64_t i = 0; i < warm_up; ++i) step();
  finish_work_on(world.device());
  world.barrier();
  const double warm_memory = memory_mib("VmRSS");
  const double total = milliseconds([&] {
    for (int64_t i = 0; i < steps; ++i) step();
    finish_work_on(world.device());
  });
  int64_t state_bytes = 0;
  for (const auto& entry : adamw.state()) {
    state_bytes +=
        8 * static_cast<const torch::optim::AdamWParamState&>(*entry.second).exp_avg().numel();
  }
  rig::rank_zero_print(nlohmann::json{{"ms", total / static_cast<double>(steps)},
                                      {"loss", early_loss},
                                      {"peak_mib", memory_mib("VmHWM")},
                                      {"growth_mib", memory_mib("VmRSS") - warm_memory},
                                      {"state_mib", static_cast<double>(state_bytes) / (1 << 20)}});
  world.barrier();
  return 0;
}

}  // namespace bench_train
