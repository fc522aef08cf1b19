#include <torch/script.h>

#include "tests/scenario/scenario.h"

// Loads an MLP with dropout and BatchNorm from model=FILE, seeds, and takes the gradients of a loss
// on the "x" of data=FILE through two nested recomputations. They go to out=FILE. Option:
// precision.
void recomputed(const Args& args) {
  namespace nn = torch::nn;
  nn::Sequential net(nn::Linear(8, 8), nn::BatchNorm1d(8), nn::Dropout(0.5), nn::Linear(8, 8));
  rig::load(net, args.text("model"));
  const torch::Tensor x = rig::load_tensors(args.text("data"))["x"];
  const auto outer = [&](const torch::Tensor& input) {
    const torch::Tensor hidden = torch::dropout(rig::recompute(net, input), 0.25, true);
    return std::tuple(net->forward(hidden), hidden.sin());
  };
  rig::improve_reproducibility(3);
  torch::Tensor loss;
  {
    const rig::Autocast scope(rig::parse_precision(args.text("precision")));
    const auto [first, second] = rig::recompute(outer, x);
    loss = (first * second).to(torch::kFloat).sum();
  }
  loss.backward();
  rig::NamedTensors result{{"next_draw", torch::rand(3)}};
  for (const auto& item : net->named_parameters()) result.insert(item.key(), item->grad());
  rig::save_tensors(result, args.text("out"));
}

// Loads SGD's state for one parameter from in=FILE, and makes a LambdaLR of 1 / (step + 1) that has
// done=N steps. It steps three times, and saves the rates and the state to out=FILE.
void scheduled(const Args& args) {
  torch::optim::SGD sgd({torch::ones(1).requires_grad_()}, 9.0);
  rig::Optimizer optimizer(sgd);
  optimizer.load_state_dict(rig::load_object(args.text("in")));
  rig::LambdaLR schedule(
      sgd, [](int64_t step) { return 1 / static_cast<double>(step + 1); },
      static_cast<uint32_t>(args.integer("done")));
  std::vector<double> rates;
  for (int step = 0; step < 3; ++step) {
    rates.push_back(sgd.param_groups()[0].options().get_lr());
    schedule.step();
  }
  rig::save_object(std::tuple(rates, optimizer.state_dict()), args.text("out"));
}

// Gives a model with a tied head the weights under the keys "0" to steps=N of in=FILE in turn, and
// averages them with decay=D. Saves averages.pt, applied.pt and after.pt in dir=FOLDER: the
// averages, and the model in and after the scope of apply(). Option: bf16.
void averaged(const Args& args) {
  torch::nn::Module net;
  net.register_module("embed", torch::nn::Embedding(67, 9));
  net.register_module("norm", torch::nn::BatchNorm1d(9));
  net.register_module("head", torch::nn::Linear(9, 67));
  rig::tie(net, "head.weight", "embed.weight");
  if (args.flag("bf16")) rig::move_to(net, torch::kBFloat16);
  rig::load(net, args.text("in"), {.key = "0"});
  rig::Ema ema(net, args.real("decay"));
  for (int64_t step = 1; step <= args.integer("steps"); ++step) {
    rig::load(net, args.text("in"), {.key = std::to_string(step)});
    ema.update();
  }
  const std::filesystem::path folder = args.text("dir");
  rig::save(ema.averages(), folder / "averages.pt");
  {
    const auto scope = ema.apply();
    rig::save(net, folder / "applied.pt");
  }
  rig::save(net, folder / "after.pt");
}

// As train(), for the TorchScript module in script=FILE, into which it loads model=FILE.
void train_script(const Args& args) {
  const rig::World world({.device_type = torch::kCPU});
  const torch::jit::Module net = torch::jit::load(args.text("script"));
  rig::load(net, args.text("model"));
  const auto model = rig::make_ddp(net);
  torch::optim::AdamW adamw(rig::parameters(net), 0.01);
  rig::Optimizer optimizer(adamw);
  const auto data = rig::load_tensors(args.text("data"));
  for (int64_t step = 0; step < data["x"].size(0); ++step) {
    const auto own = [&](const char* name) {
      return data[name][step].slice(0, world.rank(), {}, world.size());
    };
    optimizer.zero_grad();
    torch::mse_loss(model(own("x")).toTensor(), own("y")).backward();
    optimizer.step();
  }
  rig::save(net, c10::str(args.text("out"), world.rank(), ".safetensors"));
}
