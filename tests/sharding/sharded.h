#pragma once

#include "tests/support/ranks.h"

// Under the transport "auto" the CPU's weights are in shared memory, and under "gloo" they are
// gathered. Blocks are tiny, so that small models have many.
inline const rig::FullyShardOptions kSmallBlocks{.block_bytes = 512};

/// Copies of a module's whole weights and buffers. Collective.
inline rig::NamedTensors whole_state(const rig::ModuleView& module) {
  const rig::Gathered scope(module);
  rig::NamedTensors copies;
  for (const auto& item : rig::state_dict(module)) copies.insert(item.key(), item->clone());
  return copies;
}

inline testing::AssertionResult same_whole_state(const rig::ModuleView& a, const rig::ModuleView& b,
                                                 double tolerance = 0) {
  const rig::Gathered of_a(a);
  const rig::Gathered of_b(b);
  return same_state(a, b, tolerance);
}

/// Rows that depend only on the step, of which this rank has its own.
inline Tensor rows_of_step(int64_t step, int64_t width = 8) {
  here::manual_seed(100 + step);
  return own_rows(here::randn({12, width}));
}

/// A module with its wrapper and its optimizer: make_ddp()'s, or fully_shard()'s.
template <typename Net, typename Model>
struct Trainee {
  Trainee(Net module, Model wrapper, const rig::OptimizerOptions& options = {})
      : net(std::move(module)), model(std::move(wrapper)), optimizer(adamw, options) {}

  Tensor step(int64_t index) {
    optimizer.zero_grad();
    const Tensor loss = rig::accumulate_gradients(
        model, optimizer, std::vector{rows_of_step(2 * index), rows_of_step((2 * index) + 1)},
        [&](const Tensor& x) { return model(x).to(torch::kFloat).sin().mean(); });
    const Tensor norm = optimizer.clip_grad_norm(0.05);
    optimizer.step();
    return torch::stack({loss, norm.to(torch::kFloat)});
  }

  Net net;
  Model model;
  // A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
  torch::optim::AdamW adamw{net->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-3)};
  rig::Optimizer optimizer;
};

template <typename Net>
auto replicated_trainee(const Net& net, const rig::OptimizerOptions& options = {}) {
  return Trainee(net, rig::make_ddp(net), options);
}

template <typename Net>
auto sharded_trainee(const Net& net, const rig::OptimizerOptions& options = {},
                     const rig::FullyShardOptions& sharding = kSmallBlocks) {
  return Trainee(net, rig::fully_shard(net, sharding), options);
}

/// Trains two modules from `make`, one in each way, and expects the same of them.
template <typename Make>
void expect_like_ddp(const Make& make, const rig::OptimizerOptions& options = {},
                     const rig::FullyShardOptions& sharding = kSmallBlocks,
                     double tolerance = 1e-5) {
  auto replicated = replicated_trainee(make(), options);
  auto sharded = sharded_trainee(make(), options, sharding);
  for (int64_t step = 0; step < 4; ++step)
    EXPECT_TRUE(close(sharded.step(step), replicated.step(step), tolerance)) << "step " << step;
  EXPECT_TRUE(same_whole_state(sharded.net, replicated.net, tolerance));
}

/// A few layers, and a forward function that the test gives.
struct Layers : nn::Module {
  using Forward = std::function<Tensor(Layers&, const Tensor&)>;

  explicit Layers(Forward function) : body(std::move(function)) {
    here::manual_seed(0);
    for (const char* name : {"a", "b", "c", "d"})
      all.push_back(register_module(name, here::placed(nn::Linear(8, 8))));
  }
  Tensor forward(const Tensor& x) { return body(*this, x); }
  Tensor through(size_t layer, const Tensor& x) { return all[layer](x).tanh(); }

  Forward body;
  std::vector<nn::Linear> all;
};

inline auto layers_with(const Layers::Forward& forward) {
  return [forward] { return std::make_shared<Layers>(forward); };
}
