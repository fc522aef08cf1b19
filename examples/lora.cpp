// Trains a LoRA adapter for an exported GPT-2, which peft and the server both load:
// torchrig run -n 2 -- lora EXPORTED_FOLDER text.txt runs/lora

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
  int64_t max_tokens = 256;
  int64_t every = 20;
  std::vector<std::string> targets = {"c_attn"};
  int64_t lora_rank = 8;
  double lora_alpha = 16;
  double lr = 1e-3;
  double decay = 0.9;
};

using Lines = std::vector<torch::Tensor>;

// The lines to train on, and the last twentieth for evaluation. One that is too long for a batch
// or for the model is cut into several.
std::pair<Lines, Lines> read_lines(const Settings& settings) {
  constexpr int64_t kPositions = 1024;
  const rig::Tokenizer tokenizer(settings.model);
  const torch::Tensor tokens = torch::tensor(tokenizer.encode_file(settings.text), torch::kLong);
  const torch::Tensor line_ends =
      torch::tensor({tokenizer.encode("\n").back(), tokenizer.encode("\n\n").back()});
  const torch::Tensor ends = torch::isin(tokens, line_ends).nonzero() + 1;
  Lines lines;
  for (const torch::Tensor& line : tokens.tensor_split(ends.flatten())) {
    for (const torch::Tensor& part : line.split(std::min(settings.max_tokens, kPositions)))
      if (part.numel() > 1) lines.push_back(part);
  }
  if (lines.size() < 2)
    throw rig::Error(settings.text.string() + " needs two lines or more. Use more text.");
  const auto held_out = lines.end() - std::max<int64_t>(1, std::ssize(lines) / 20);
  return {{lines.begin(), held_out}, {held_out, lines.end()}};
}

struct Batch {
  torch::Tensor inputs;
  torch::Tensor targets;
  int64_t predictions;
};

// How a loader finds the tensors to move to the device.
auto device_parts(Batch& batch) {
  return std::tie(batch.inputs, batch.targets);
}

// Causal attention never looks at padding on the right, so there is no mask.
Batch pad(const Lines& lines) {
  constexpr int64_t kIgnored = -100;  // By cross_entropy_loss().
  const torch::Tensor rows = torch::pad_sequence(lines, /*batch_first=*/true, kIgnored);
  const torch::Tensor targets = rows.slice(1, 1);
  return {rows.slice(1, 0, -1).clamp_min(0), targets, (targets != kIgnored).sum().item<int64_t>()};
}

auto padded_loader(const Lines& lines, int64_t max_tokens, rig::LoaderOptions options) {
  std::vector<int64_t> lengths;
  for (const torch::Tensor& line : lines) lengths.push_back(line.numel());
  options.sampler = rig::length_sampler(lengths, max_tokens);
  return rig::make_loader(lines, pad, options);
}

void train(const Settings& settings) {
  const rig::World world;
  rig::improve_reproducibility(0, {.per_rank = true});
  const auto [train_lines, eval_lines] = read_lines(settings);
  auto loader = padded_loader(train_lines, settings.max_tokens, {.shuffle = true});
  auto eval_loader = padded_loader(eval_lines, settings.max_tokens, {.evaluation = true});

  auto net = rig::load_exported(settings.model / "model.pt2");
  net->add_lora({.target_modules = settings.targets,
                 .r = settings.lora_rank,
                 .lora_alpha = settings.lora_alpha});
  rig::move_to(net, world.device());
  const auto model = rig::make_ddp(net);
  const auto loss_of = [&](const Batch& batch) {
    const auto logits = model(batch.inputs).toGenericDict().at("logits").toTensor();
    return torch::cross_entropy_loss(logits.flatten(0, 1), batch.targets.flatten());
  };
  torch::optim::AdamW adamw(rig::parameters(net, rig::Only::Trainable), settings.lr);
  rig::Optimizer optimizer(adamw);
  rig::Ema ema(net, settings.decay, rig::Only::Trainable);

  int64_t step = 0;
  rig::Checkpoints checkpoints(
      settings.out, {.keep = 2, .best = {.metric = "eval/loss"}, .share_unchanged = true}, net,
      optimizer, ema, loader);
  checkpoints.track("step", step);
  if (checkpoints.resume()) rig::rank_zero_print("resumed at step ", step, " of ", settings.steps);

  rig::Metrics metrics;
  const auto evaluate = [&] {
    const auto averages = ema.apply();
    const rig::Evaluation scope(net);
    for (const Batch& batch : eval_loader)
      metrics.add("eval/loss", loss_of(batch), batch.predictions);
  };
  while (step < settings.steps) {
    for (const Batch& batch : loader) {
      optimizer.zero_grad();
      const torch::Tensor loss = loss_of(batch);
      loss.backward();
      optimizer.clip_grad_norm(1);
      optimizer.step();
      ema.update();
      ++step;
      metrics.add("train/loss", loss, batch.predictions);
      if (step % settings.every == 0 || step == settings.steps) {
        evaluate();
        const auto means = metrics.reduce();
        for (const auto& [name, mean] : means)
          rig::rank_zero_print("step ", step, ' ', name, ' ', std::setprecision(7), mean);
        checkpoints.save(means);
      }
      if (step == settings.steps) break;
    }
  }

  const auto best = checkpoints.best();
  if (!best) throw rig::Error("No checkpoint has a finite loss. Start again with a lower --lr.");
  checkpoints.load_weights(best->path);
  const auto averages = ema.apply();
  if (world.rank() == 0) net->save_lora(settings.out / "adapter");
  rig::rank_zero_print("the adapter is from ", best->path.filename().string(), ", with eval/loss ",
                       std::setprecision(7), best->metrics.at("eval/loss"));
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Fine-tunes an exported GPT-2 with LoRA, for peft and for the server.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A folder from `torchrig export`")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("TEXT", s.text, "A text file")->required();
  app.add_option("OUT", s.out, "The folder for checkpoints and the adapter")->required();
  app.add_option("--steps", s.steps)->check(CLI::PositiveNumber);
  app.add_option("--max-tokens", s.max_tokens, "Tokens for each rank in one step, with padding")
      ->check(CLI::Range(2, 1 << 20));
  app.add_option("--every", s.every, "Steps between evaluations and checkpoints")
      ->check(CLI::PositiveNumber);
  app.add_option("--targets", s.targets, "The last parts of the names of the layers to adapt");
  app.add_option("--lora-rank", s.lora_rank)->check(CLI::PositiveNumber);
  app.add_option("--lora-alpha", s.lora_alpha)->check(CLI::PositiveNumber);
  app.add_option("--lr", s.lr)->check(CLI::PositiveNumber);
  app.add_option("--decay", s.decay, "Of the weights' average")->check(CLI::Range(0.0, 1.0));
  CLI11_PARSE(app, argc, argv);
  train(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "lora: " << error.what() << '\n';
  return 1;
}
