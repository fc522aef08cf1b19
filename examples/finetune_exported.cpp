// Fine-tunes any exported language model, with no model code:
// torchrig run -n 2 -- finetune_exported EXPORTED_FOLDER text.txt runs/tuned

#include <filesystem>
#include <iomanip>
#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;
namespace fs = std::filesystem;

namespace {

struct Settings {
  fs::path model;
  fs::path text;
  fs::path out;
  int64_t steps = 200;
  int64_t warmup = 20;
  int64_t batch_size = 2;
  int64_t accumulate = 2;
  int64_t context = 128;
  int64_t every = 50;
  double lr = 5e-5;
  bool in_order = false;
  std::string recompute;
};

// Rows of context + 1 tokens.
torch::Tensor read_rows(const Settings& settings) {
  const torch::Tensor tokens =
      torch::tensor(rig::Tokenizer(settings.model).encode_file(settings.text));
  if (tokens.numel() <= settings.context)
    throw rig::Error(settings.text.string() + " is too short. Use a lower --context.");
  return tokens.unfold(0, settings.context + 1, settings.context + 1);
}

void finetune(const Settings& settings) {
  const rig::World world;
  auto net = rig::load_exported(settings.model / "model.pt2");
  rig::move_to(net, world.device());
  const auto model = rig::make_ddp(net);
  const auto next_token_loss = [&](const torch::Tensor& rows) {
    const auto logits = model(rows.slice(1, 0, -1)).toGenericDict().at("logits").toTensor();
    return torch::cross_entropy_loss(logits.flatten(0, 1), rows.slice(1, 1).flatten());
  };
  if (!settings.recompute.empty()) net->recompute(settings.recompute);
  rig::improve_reproducibility(0, {.per_rank = true});

  torch::optim::AdamW adamw(
      rig::weight_decay_groups(net, torch::optim::AdamWOptions(settings.lr).weight_decay(0.1)));
  rig::Optimizer optimizer(adamw);
  rig::LambdaLR schedule(
      adamw, rig::warmup_cosine(std::min(settings.warmup, settings.steps), settings.steps));
  // A loader's batch is a whole step, which is cut into parts below.
  auto loader = rig::make_loader(read_rows(settings),
                                 {.batch_size = settings.batch_size * settings.accumulate,
                                  .shuffle = !settings.in_order,
                                  .drop_last = true});
  int64_t step = 0;
  rig::Checkpoints checkpoints(settings.out, {.keep = 1}, net, optimizer, schedule, loader);
  checkpoints.track("step", step);
  if (checkpoints.resume()) rig::rank_zero_print("resumed at step ", step, " of ", settings.steps);

  while (step < settings.steps) {
    for (const torch::Tensor& batch : loader) {
      optimizer.zero_grad();
      const torch::Tensor loss = rig::accumulate_gradients(
          model, optimizer, batch.chunk(settings.accumulate), next_token_loss);
      optimizer.clip_grad_norm(1);
      optimizer.step();
      schedule.step();
      rig::rank_zero_print("step ", ++step, " train/loss ", std::fixed, std::setprecision(6),
                           world.mean(loss).item<double>());
      if (step % settings.every == 0) checkpoints.save();
      if (step == settings.steps) break;
    }
  }

  if (world.rank() > 0) return;
  rig::save(net, settings.out / "model.safetensors");
  net->save_program(settings.out / "model.pt2");
  for (const char* name : {"config.json", "tokenizer.json", "model.json"})
    fs::copy_file(settings.model / name, settings.out / name, fs::copy_options::overwrite_existing);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app(
      "Fine-tunes an exported language model, and writes a folder for generate and transformers.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A folder from `torchrig export`")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("TEXT", s.text, "A text file")->required();
  app.add_option("OUT", s.out, "The folder for checkpoints and the result")->required();
  app.add_option("--steps", s.steps)->check(CLI::PositiveNumber);
  app.add_option("--warmup", s.warmup)->check(CLI::NonNegativeNumber);
  app.add_option("--batch-size", s.batch_size, "Rows for each rank in one forward pass")
      ->check(CLI::PositiveNumber);
  app.add_option("--accumulate", s.accumulate, "Forward passes in one step")
      ->check(CLI::PositiveNumber);
  app.add_option("--context", s.context)->check(CLI::PositiveNumber);
  app.add_option("--every", s.every, "Steps between checkpoints")->check(CLI::PositiveNumber);
  app.add_option("--lr", s.lr)->check(CLI::PositiveNumber);
  app.add_flag("--in-order", s.in_order, "Do not shuffle");
  app.add_option("--recompute", s.recompute, "Submodules to run again in backward: model.layers");
  CLI11_PARSE(app, argc, argv);
  if (fs::exists(s.out) && fs::equivalent(s.out, s.model))
    throw rig::Error("OUT is the model's own folder. Name another.");
  finetune(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "finetune_exported: " << error.what() << '\n';
  return 1;
}
