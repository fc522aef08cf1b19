// Trains the model of vq_vae.py, with its own backward() and its branch on the mode:
// vq_vae model.pt2 trained.pt2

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

// Sine waves of random phases.
torch::Tensor waves(int64_t count) {
  return ((torch::rand({count, 1}) * 6.28) + (torch::arange(16) * 0.4)).sin();
}

void train(const Settings& settings) {
  auto net = rig::load_exported(settings.model);
  torch::optim::Adam adam(net->parameters(), 0.003);
  rig::Optimizer optimizer(adam);
  torch::manual_seed(0);
  const torch::Tensor held_out = waves(256);
  const auto report = [&](const char* when) {
    const rig::Evaluation scope(net);
    const torch::Tensor error = net(held_out).toGenericDict().at("error").toTensor();
    std::cout << "held-out error " << when << ": " << error.item<double>() << '\n';
  };
  report("before");
  for (int64_t step = 0; step < settings.steps; ++step) {
    const auto losses = net(waves(64)).toGenericDict();
    optimizer.zero_grad();
    (losses.at("error").toTensor() + (0.25 * losses.at("commitment").toTensor())).backward();
    optimizer.step();
  }
  report("after");
  net->save_program(settings.out);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Trains an exported VQ-VAE.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A file from vq_vae.py")->required();
  app.add_option("OUT", s.out, "The .pt2 for the trained model")->required();
  app.add_option("--steps", s.steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  train(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "vq_vae: " << error.what() << '\n';
  return 1;
}
