// Fine-tunes distilgpt2: torchrig run -n 2 -- finetune MODEL_FOLDER text.txt runs/gpt2

#include <filesystem>
#include <iomanip>
#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "models/gpt2.h"

namespace rig = torchrig;
namespace fs = std::filesystem;

namespace {

struct Settings {
  fs::path model;
  fs::path text;
  fs::path out;
  std::string precision = "auto";
  int64_t steps = 200;
  int64_t warmup = 20;
  int64_t batch_size = 2;
  int64_t accumulate = 2;
  int64_t context = 128;
  int64_t every = 50;
  double lr = 5e-5;
  double dropout = 0.1;
  bool in_order = false;
  bool sharded = false;
  bool fully_shard = false;
  bool recompute = false;
};

// Rows of context + 1 tokens. The last twentieth is for evaluation.
std::pair<torch::Tensor, torch::Tensor> read_rows(const Settings& settings,
                                                  const Gpt2Config& config) {
  const torch::Tensor tokens =
      torch::tensor(rig::Tokenizer(settings.model).encode_file(settings.text));
  const int64_t count = tokens.numel() / (settings.context + 1);
  if (count < 2) {
    throw rig::Error(settings.text.string() +
                     " is too short for two rows. Use more text, or a lower --context.");
  }
  if (tokens.max().item<int64_t>() >= config.vocabulary)
    throw rig::Error(settings.model.string() + " has another tokenizer than GPT-2's.");
  const torch::Tensor rows = tokens.slice(0, 0, count * (settings.context + 1)).view({count, -1});
  const int64_t held_out = std::max<int64_t>(1, count / 20);
  return {rows.slice(0, 0, -held_out), rows.slice(0, -held_out)};
}

// `model` is the wrapper of either kind, and the loop is the same for both.
void train(const auto& model, const Settings& settings, const torch::Tensor& train_rows,
           const torch::Tensor& eval_rows) {
  const rig::World world;
  Gpt2Impl& net = model.module();
  const auto next_token_loss = [&](const torch::Tensor& rows) {
    return model(rows.slice(1, 0, -1), rows.slice(1, 1));
  };
  torch::optim::AdamW adamw(
      rig::weight_decay_groups(net, torch::optim::AdamWOptions(settings.lr).weight_decay(0.1)));
  const rig::Precision chosen = settings.precision == "auto"
                                    ? rig::fastest_precision(world.device())
                                    : rig::parse_precision(settings.precision);
  rig::Optimizer optimizer(adamw, {.precision = chosen, .sharded = settings.sharded});
  rig::LambdaLR schedule(
      adamw, rig::warmup_cosine(std::min(settings.warmup, settings.steps), settings.steps));
  // A loader's batch is a whole step, which is cut into parts below.
  auto loader =
      rig::make_loader(train_rows, {.batch_size = settings.batch_size * settings.accumulate,
                                    .shuffle = !settings.in_order,
                                    .drop_last = true});
  auto eval_loader =
      rig::make_loader(eval_rows, {.batch_size = settings.batch_size, .evaluation = true});

  int64_t step = 0;
  rig::Checkpoints checkpoints(settings.out,
                               {.keep = 2, .background = true, .save_on_sigterm = true}, net,
                               optimizer, schedule, loader);
  checkpoints.track("step", step);
  if (checkpoints.resume()) rig::rank_zero_print("resumed at step ", step, " of ", settings.steps);
  rig::EventLog log(settings.out / "events", step + 1);
  rig::Metrics metrics;
  const auto report = [&] {
    for (const auto& [name, value] : metrics.reduce()) {
      log.add(name, value, step);
      rig::rank_zero_print("step ", step, ' ', name, ' ', std::fixed, std::setprecision(6), value);
    }
  };

  while (step < settings.steps) {
    for (const torch::Tensor& batch : loader) {
      optimizer.zero_grad();
      const torch::Tensor loss = rig::accumulate_gradients(
          model, optimizer, batch.chunk(settings.accumulate), next_token_loss);
      optimizer.clip_grad_norm(1);
      optimizer.step();
      if (!optimizer.step_was_skipped()) schedule.step();
      ++step;
      metrics.add("train/loss", loss, batch.size(0));
      report();
      if (checkpoints.save_if_terminated()) return;
      if (step % settings.every == 0 || step == settings.steps) {
        const rig::Evaluation scope(net);
        const auto precision = optimizer.autocast();
        for (const torch::Tensor& rows : eval_loader)
          metrics.add("eval/loss", next_token_loss(rows), rows.size(0));
        report();
        checkpoints.save();
      }
      if (step == settings.steps) break;
    }
  }

  checkpoints.wait();
  // No rank has all of a fully sharded model, so all of them save it.
  if (world.rank() == 0 || settings.fully_shard) rig::save(net, settings.out / "model.safetensors");
  if (world.rank() > 0) return;
  fs::copy_file(settings.model / "config.json", settings.out / "config.json",
                fs::copy_options::skip_existing);
}

void finetune(const Settings& settings) {
  const rig::World world;
  rig::improve_reproducibility(0, {.per_rank = true});
  if (!fs::exists(settings.model / "config.json")) {
    throw rig::Error(settings.model.string() + " has no config.json. Download that file too.");
  }
  if (fs::exists(settings.out) && fs::equivalent(settings.out, settings.model)) {
    throw rig::Error("OUT is the model's own folder, whose weights would be lost. Name another.");
  }
  const Gpt2Config config{.dropout = settings.dropout, .recompute = settings.recompute};
  const auto [train_rows, eval_rows] = read_rows(settings, config);
  Gpt2 net = [&] {
    const rig::SkipInit scope;
    return Gpt2(config);
  }();
  if (settings.fully_shard) {
    const auto model = rig::fully_shard(net);
    rig::load(net, settings.model, Gpt2Impl::load_options());  // Each rank reads its own share.
    return train(model, settings, train_rows, eval_rows);
  }
  rig::load(net, settings.model, Gpt2Impl::load_options());
  rig::move_to(net, world.device());
  train(rig::make_ddp(net), settings, train_rows, eval_rows);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Fine-tunes distilgpt2, and writes a folder that transformers loads.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "The downloaded folder of distilbert/distilgpt2")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("TEXT", s.text, "A text file")->required();
  app.add_option("OUT", s.out, "The folder for checkpoints, events and the result")->required();
  app.add_option("--precision", s.precision, "auto is bf16 where that is fast, and else fp32")
      ->check(CLI::IsMember({"auto", "fp32", "bf16", "fp16"}));
  app.add_option("--steps", s.steps)->check(CLI::PositiveNumber);
  app.add_option("--warmup", s.warmup)->check(CLI::NonNegativeNumber);
  app.add_option("--batch-size", s.batch_size, "Rows for each rank in one forward pass")
      ->check(CLI::PositiveNumber);
  app.add_option("--accumulate", s.accumulate, "Forward passes in one step")
      ->check(CLI::PositiveNumber);
  app.add_option("--context", s.context)->check(CLI::Range(1, 1024));
  app.add_option("--every", s.every, "Steps between evaluations and checkpoints")
      ->check(CLI::PositiveNumber);
  app.add_option("--lr", s.lr)->check(CLI::PositiveNumber);
  app.add_option("--dropout", s.dropout)->check(CLI::Range(0.0, 1.0));
  app.add_flag("--in-order", s.in_order, "Do not shuffle");
  app.add_flag("--sharded", s.sharded, "Shard the optimizer's step and state");
  app.add_flag("--fully-shard", s.fully_shard, "Shard the weights and gradients too");
  app.add_flag("--recompute", s.recompute, "Save memory by running each block again in backward");
  CLI11_PARSE(app, argc, argv);
  finetune(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "finetune: " << error.what() << '\n';
  return 1;
}
