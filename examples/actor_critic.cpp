// Teaches an agent from actor_critic.py to jump to the origin, through its three methods:
// torchrig run -n 2 -- actor_critic agent.pt2 trained.pt2

#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;

namespace {

struct Settings {
  std::string model;
  std::string out;
  int64_t steps = 300;
};

void train(const Settings& settings) {
  const rig::World world;
  auto net = rig::load_exported(settings.model);
  rig::move_to(net, world.device());
  const auto agent = rig::make_ddp(net);
  const auto act = agent.method("act");
  const auto log_prob = agent.method("log_prob");
  const auto value = agent.method("value");
  torch::optim::Adam adam(net->parameters(), 0.01);
  rig::Optimizer optimizer(adam);

  // Each rank plays its part of the same episodes, so the result does not depend on their number.
  torch::manual_seed(0);
  const auto draw = [&] {
    return torch::randn({240, 2}).tensor_split(world.size())[world.rank()].to(world.device());
  };
  for (int64_t step = 1; step <= settings.steps; ++step) {
    const torch::Tensor position = draw();
    const torch::Tensor jump = act(position, draw()).toTensor().detach();
    const torch::Tensor reward = -(position + jump).square().sum(1);
    const torch::Tensor advantage = reward - value(position).toTensor();
    const torch::Tensor loss = advantage.square().mean() -
                               (log_prob(position, jump).toTensor() * advantage.detach()).mean();
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step == 1 || step % 20 == 0)
      rig::rank_zero_print("step ", step, " reward ", world.mean(reward.mean()).item<double>());
  }
  if (world.rank() == 0) net->save_program(settings.out);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Trains an exported actor-critic.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A file from actor_critic.py")->required();
  app.add_option("OUT", s.out, "The .pt2 for the trained model")->required();
  app.add_option("--steps", s.steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  train(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "actor_critic: " << error.what() << '\n';
  return 1;
}
