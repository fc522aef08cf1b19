// Learns to tell which of eight numbers is the largest, and serves its latest weights meanwhile.

#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;
namespace nn = torch::nn;

namespace {

struct Net : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(hidden(x).relu()); }
  nn::Linear hidden = register_module("hidden", nn::Linear(8, 256));
  nn::Linear head = register_module("head", nn::Linear(256, 8));
};

void train_and_serve(int port, int64_t steps) {
  const torch::Device device = rig::World().device();
  rig::ModelPool pool({.device = device, .capacity_bytes = 1 << 20});
  const auto served = pool.add(std::make_shared<Net>());

  rig::Server server({.port = port});
  server.add("largest", served,
             {.inputs = {{"x", torch::kFloat, {-1, 8}}},
              .outputs = {{"scores", torch::kFloat, {-1, 8}}},
              .max_batch = 64});
  std::cout
      << "curl http://127.0.0.1:" << server.port() << "/v2/models/largest/infer -d "
      << R"('{"inputs":[{"name":"x","datatype":"FP32","shape":[1,8],"data":[0,0,0,2,0,1,0,0]}]}')"
      << '\n'
      << std::flush;

  Net learner;
  rig::move_to(learner, device);
  torch::optim::AdamW adamw(learner.parameters());
  rig::Optimizer optimizer(adamw);
  const auto train_step = [&](int64_t step) {
    const torch::Tensor x = torch::randn({256, 8}, device);
    optimizer.zero_grad();
    torch::cross_entropy_loss(learner.forward(x), x.argmax(1)).backward();
    optimizer.step();
    if (step % 100 == 99) served.replace(rig::state_dict(learner));
  };
  // It stands still whenever a request runs.
  pool.train(learner, train_step, {.steps = steps}).wait();
  std::cout << steps << " steps, which stood still " << pool.stats().preemptions << " times\n";
}

}  // namespace

int main(int argc, char** argv) try {
  int port = 8000;
  int64_t steps = 100'000;
  CLI::App app("Trains a small model, and serves its latest weights over HTTP until it is done.");
  app.add_option("--port", port, "0 takes a free one")->capture_default_str();
  app.add_option("--steps", steps)->check(CLI::PositiveNumber)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  train_and_serve(port, steps);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_and_serve: " << error.what() << '\n';
  return 1;
}
