// Trains a CNN on images, alone or on any number of ranks: torchrig run -n 2 -- digits

#include <iomanip>
#include <iostream>
#include <optional>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "digits/images.h"
#include "digits/net.h"

namespace rig = torchrig;
namespace F = torch::nn::functional;

namespace {

struct Settings {
  std::string data = DIGITS_CSV;
  std::string out;
  std::string precision = "fp32";
  int64_t epochs = 0;
  int64_t batch_size = 32;
  int64_t seed = 42;
  int sigterm_status = 0;
};

double accuracy(DigitNet& net, const Images& images) {
  const rig::Evaluation scope(net);
  rig::Metrics metrics;
  for (auto& batch :
       rig::make_loader(images.pixels, images.labels, {.batch_size = 256, .evaluation = true})) {
    const auto correct = net(batch.data).argmax(1).eq(batch.target);
    metrics.add("accuracy", correct.to(torch::kDouble).mean(), correct.size(0));
  }
  return metrics.reduce().at("accuracy");
}

int train(const Settings& settings) {
  const rig::World world;
  rig::improve_reproducibility(settings.seed, {.per_rank = true});
  const auto [train_set, test_set] = read_images(settings.data);
  const int64_t samples = train_set.labels.size(0);
  const int64_t epochs = settings.epochs > 0 ? settings.epochs : samples > 10'000 ? 4 : 15;

  DigitNet net(train_set.pixels.size(2), train_set.pixels.size(3),
               train_set.labels.max().item<int64_t>() + 1);
  rig::move_to(net, world.device());
  const auto model = rig::make_ddp(net);
  torch::optim::AdamW adamw(net->parameters(), 2e-3);
  rig::Optimizer optimizer(adamw, {.precision = rig::parse_precision(settings.precision)});
  // The rate does not depend on --epochs, so a finished run can be taken further.
  torch::optim::StepLR schedule(adamw, 1, samples > 10'000 ? 0.4 : 0.85);
  auto loader = rig::make_loader(train_set.pixels, train_set.labels,
                                 {.batch_size = settings.batch_size, .shuffle = true});
  rig::rank_zero_print("ranks: ", world.size(), ", device: ", world.device(),
                       ", transport: ", world.transport(), ", precision: ", settings.precision,
                       ", parameters: ", rig::count_parameters(net));

  std::optional<rig::Checkpoints> checkpoints;
  if (!settings.out.empty()) {
    checkpoints.emplace(settings.out, rig::CheckpointOptions{.save_on_sigterm = true}, net,
                        optimizer, schedule, loader);
    if (checkpoints->resume()) rig::rank_zero_print("resumed after ", loader.epoch(), " epochs");
  }

  while (loader.epoch() < epochs) {
    rig::Progress progress(
        "epoch " + std::to_string(loader.epoch() + 1) + '/' + std::to_string(epochs),
        loader.remaining());
    for (auto& batch : loader) {
      optimizer.zero_grad();
      torch::Tensor loss;
      {
        const auto scope = optimizer.autocast();
        loss = F::cross_entropy(model(batch.data), batch.target);
      }
      optimizer.scale_loss(loss).backward();
      optimizer.step();
      progress.update(loss, batch.data.size(0) * world.size());
      if (checkpoints && checkpoints->save_if_terminated()) return settings.sigterm_status;
    }
    schedule.step();
    if (checkpoints) checkpoints->save();
  }

  if (checkpoints && world.rank() == 0) rig::save(net, settings.out + "/model.safetensors");
  rig::rank_zero_print("test accuracy: ", std::fixed, std::setprecision(4),
                       accuracy(net, test_set));
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Trains a small CNN, and prints its accuracy on held-out images.");
  app.add_option("--data", settings.data,
                 "A folder of MNIST-format files, or a CSV file (default: 8x8 digits)");
  app.add_option("--out", settings.out,
                 "A folder to resume from, and for checkpoints and model.safetensors");
  app.add_option("--epochs", settings.epochs, "Default: 15, or 4 above 10,000 images")
      ->check(CLI::PositiveNumber);
  app.add_option("--precision", settings.precision)->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  app.add_option("--batch-size", settings.batch_size, "For each rank")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--seed", settings.seed)->capture_default_str();
  app.add_option("--sigterm-status", settings.sigterm_status,
                 "The exit status after a save on SIGTERM")
      ->check(CLI::Range(0, 255))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  return train(settings);
} catch (const std::exception& error) {
  std::cerr << "digits: " << error.what() << '\n';
  return 1;
}
