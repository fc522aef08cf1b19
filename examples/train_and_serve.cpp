// Serves a model that tells which of eight numbers is the largest. Between requests it trains an
// adapter that tells the smallest, and serves the latest as a variant of the same weights:
// python train_and_serve.py largest.pt2 && train_and_serve largest.pt2 smallest

#include <filesystem>
#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;
namespace fs = std::filesystem;

namespace {

void train_and_serve(const fs::path& program, const fs::path& adapter, int port, int64_t steps) {
  const torch::Device device = rig::World().device();
  rig::ModelPool pool({.device = device, .capacity_bytes = 1 << 20});
  const auto base = pool.add(rig::load_exported(program, {.load_weights = false}), program);

  // The pool holds equal weights once, so the learner costs only its adapter.
  auto learner = rig::load_exported(program);
  learner->add_lora({.target_modules = {"hidden", "head"}});
  learner->save_lora(adapter);
  const auto pooled_learner = pool.add(learner, program, {.load = {.only = rig::Only::Frozen}});
  const auto variant = pool.add_variant(base, adapter);

  rig::Server server({.port = port});
  const rig::ServedSignature signature{.inputs = {{"x", torch::kFloat, {-1, 8}}},
                                       .outputs = {{"scores", torch::kFloat, {-1, 8}}},
                                       .max_batch = 64};
  server.add("largest", base, signature);
  server.add("smallest", variant, signature);
  std::cout
      << "curl http://127.0.0.1:" << server.port() << "/v2/models/smallest/infer -d "
      << R"('{"inputs":[{"name":"x","datatype":"FP32","shape":[1,8],"data":[0,0,0,-2,0,2,0,0]}]}')"
      << '\n'
      << std::flush;

  torch::optim::AdamW adamw(rig::parameters(learner, rig::Only::Trainable), 0.01);
  rig::Optimizer optimizer(adamw);
  const auto train_step = [&](int64_t step) {
    const torch::Tensor x = torch::randn({256, 8}, device);
    optimizer.zero_grad();
    torch::cross_entropy_loss(learner(x).toTensor(), x.argmin(1)).backward();
    optimizer.step();
    if (step % 100 != 99) return;
    learner->save_lora(adapter);
    variant.replace(adapter);
  };
  // It stands still whenever a request runs.
  pool.train(pooled_learner, train_step, {.steps = steps}).wait();
  std::cout << steps << " steps, which stood still " << pool.stats().preemptions
            << " times. The pool has " << pool.stats().bytes_in_use
            << " bytes in use, and the base takes " << base.bytes() << ".\n";
}

}  // namespace

int main(int argc, char** argv) try {
  fs::path program;
  fs::path adapter;
  int port = 8000;
  int64_t steps = 100'000;
  CLI::App app("Serves a small model, and the latest of an adapter that it trains meanwhile.");
  app.add_option("PROGRAM", program, "From train_and_serve.py")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("ADAPTER", adapter, "The folder to write the adapter to")->required();
  app.add_option("--port", port, "0 takes a free one")->capture_default_str();
  app.add_option("--steps", steps)->check(CLI::PositiveNumber)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  train_and_serve(program, adapter, port, steps);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_and_serve: " << error.what() << '\n';
  return 1;
}
