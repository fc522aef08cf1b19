// Serves three published models from an arena that cannot hold them all, while a fourth trains.

#include <chrono>
#include <iomanip>
#include <iostream>
#include <thread>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "digits/net.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace rig = torchrig;

namespace {

struct Settings {
  std::string resnet18;
  std::string resnet50;
  std::string gpt2;
  std::string exported;
  std::string timeline;
  int64_t capacity_mib = 360;
  int requests = 12;
};

torch::Tensor logits_in(const c10::IValue& output) {
  return (output.isTensor() ? output : output.toGenericDict().at("logits")).toTensor();
}

void serve(const Settings& settings) {
  const torch::Device device = rig::World().device();
  rig::ModelPool pool({.device = device,
                       .capacity_bytes = settings.capacity_mib << 20,
                       .timeline = settings.timeline});
  const auto [small, large, gpt2] = [&] {
    const rig::SkipInit scope;
    return std::tuple(
        pool.add(ResNet(18), settings.resnet18, {.name = "resnet18"}),
        pool.add(ResNet(50), settings.resnet50, {.name = "resnet50"}),
        pool.add(Gpt2(), settings.gpt2, {.name = "distilgpt2", .load = Gpt2Impl::load_options()}));
  }();
  std::optional<rig::ModelHandle<rig::ExportedImpl>> exported;
  if (!settings.exported.empty()) {
    const std::string& path = settings.exported;
    exported = pool.add(rig::load_exported(path, {.load_weights = false}), path);
  }

  DigitNet learner(28, 28, 10);
  rig::move_to(learner, device);
  torch::optim::AdamW adamw(learner->parameters());
  rig::Optimizer optimizer(adamw);
  const auto train_step = [&](int64_t /*step*/) {
    const torch::Tensor images = torch::randn({32, 1, 28, 28}, device);
    const torch::Tensor brightest_band =
        images.slice(2, 0, 20).reshape({32, 10, -1}).sum(2).argmax(1);
    optimizer.zero_grad();
    torch::cross_entropy_loss(learner(images), brightest_band).backward();
    optimizer.step();
  };
  auto training = pool.train(learner, train_step, {.workspace_bytes = 64 << 20});

  const torch::Tensor image = torch::rand({1, 3, 224, 224}, device);
  const torch::Tensor tokens =
      torch::randint(30'000, {1, 32}, torch::dtype(torch::kLong).device(device));
  const auto request = [](const char* name, const auto& model, const torch::Tensor& input) {
    const bool was_resident = model.is_resident();
    const auto start = std::chrono::steady_clock::now();
    const torch::Tensor logits = logits_in(model(input)).cpu();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    std::cout << std::left << std::setw(12) << name << (was_resident ? "resident " : "switched ")
              << std::fixed << std::setprecision(1) << time.count() << " ms\n";
  };
  for (int i = 0; i < settings.requests; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    if (i % 2 == 0) request("resnet18", small, image);
    if (i % 4 == 1) request("resnet50", large, image);
    if (i % 4 == 3) request("distilgpt2", gpt2, tokens);
    if (i % 4 == 2 && exported) request("exported", *exported, tokens);
  }

  training.stop();
  const rig::PoolStats stats = pool.stats();
  std::cout << stats.hits << " hits, " << stats.loads << " loads, " << (stats.bytes_loaded >> 20)
            << " MiB loaded; " << training.steps_done() << " training steps, " << stats.steps_redone
            << " redone\n";
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app(
      "Serves three models under a memory cap while another trains, and prints latencies.");
  app.add_option("RESNET18", settings.resnet18, "The downloaded folder of timm/resnet18.a1_in1k")
      ->required();
  app.add_option("RESNET50", settings.resnet50, "That of timm/resnet50.a1_in1k")->required();
  app.add_option("DISTILGPT2", settings.gpt2, "That of distilbert/distilgpt2")->required();
  app.add_option("--exported", settings.exported,
                 "Serve an exported language model's model.pt2 too");
  app.add_option("--capacity", settings.capacity_mib, "In MiB")
      ->check(CLI::Range(64, 1 << 24))
      ->capture_default_str();
  app.add_option("--requests", settings.requests)->capture_default_str();
  app.add_option("--timeline", settings.timeline, "A file for Perfetto");
  CLI11_PARSE(app, argc, argv);
  serve(settings);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
