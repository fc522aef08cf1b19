// Our side, and stock LibTorch's, of bench_optim.py: bench optim step|precision|walk.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_optim {

namespace {

namespace nn = torch::nn;
using nlohmann::json;

json steps() {
  json result;
  for (const auto& [name, count, size] :
       {std::tuple("large", 8, 1'000'000), std::tuple("small", 300, 256)}) {
    std::vector<torch::Tensor> parameters;
    for (int i = 0; i < count; ++i)
      parameters.emplace_back(torch::randn(size).requires_grad_()).mutable_grad() =
          torch::randn(size);
    torch::optim::AdamW stock(parameters);
    torch::optim::AdamW wrapped(parameters);
    rig::Optimizer ours(wrapped);
    result[c10::str(name, " stock")] = median_milliseconds(15, [&] { stock.step(); });
    result[name] = median_milliseconds(count > 100 ? 500 : 40, [&] { ours.step(); });
  }
  return result;
}

json precisions() {
  json result;
  for (const char* name : {"fp32", "bf16"}) {
    nn::Sequential net(nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 256), nn::ReLU(),
                       nn::Linear(256, 10));
    torch::optim::AdamW adamw(net->parameters());
    rig::Optimizer optimizer(adamw, {.precision = rig::parse_precision(name)});
    const auto x = torch::randn({64, 784});
    result[name] = median_milliseconds(15, [&] {
      optimizer.zero_grad();
      const auto loss = [&] {
        const auto scope = optimizer.autocast();
        return torch::cross_entropy_loss(net->forward(x), torch::randint(10, {64}, torch::kLong));
      }();
      optimizer.scale_loss(loss).backward();
      optimizer.step();
    });
  }
  return result;
}

json walks() {
  json result;
  for (const int tensors : {10'000, 100'000}) {
    nn::ModuleList net;
    for (int i = 0; i < tensors / 2; ++i) net->push_back(nn::Linear(2, 2));
    bool wide = false;
    result[c10::str("count ", tensors)] =
        median_milliseconds(3, [&] { rig::count_parameters(net); });
    result[c10::str("name ", tensors)] = median_milliseconds(3, [&] { rig::full_names(net); });
    result[c10::str("move ", tensors)] = median_milliseconds(3, [&] {
      wide = !wide;
      rig::move_to(net, wide ? torch::kDouble : torch::kFloat);
    });
  }
  return result;
}

}  // namespace

int run(char** argv) {
  const std::string part = argv[1];
  std::cout << (part == "step" ? steps() : part == "precision" ? precisions() : walks()) << '\n';
  return 0;
}

}  // namespace bench_optim
