#include "tests/scenario/scenario.h"
#include "torchrig/core/values.h"

namespace {

namespace optim = torch::optim;
using rig::detail::lookup;

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& name,
                                                 const std::vector<torch::Tensor>& parameters) {
  if (name == "SGD") return std::make_unique<optim::SGD>(parameters, 1.0);
  if (name == "Adam") return std::make_unique<optim::Adam>(parameters);
  if (name == "AdamW") return std::make_unique<optim::AdamW>(parameters);
  if (name == "Adagrad") return std::make_unique<optim::Adagrad>(parameters);
  if (name == "RMSprop") return std::make_unique<optim::RMSprop>(parameters);
  optim::LBFGSOptions options(0.1);
  options.max_iter(3).history_size(5);
  if (name == "LBFGS-wolfe") options.line_search_fn("strong_wolfe");
  return std::make_unique<optim::LBFGS>(parameters, options);
}

double number_or(const c10::IValue& dict, const char* key, double otherwise) {
  return lookup(dict, key).isNone() ? otherwise : rig::detail::number_at(dict, key);
}

c10::IValue optimize_case(const c10::IValue& test) {
  std::vector<torch::Tensor> p;
  for (const auto& tensor : lookup(test, "params").toListRef())
    p.push_back(tensor.toTensor().requires_grad_());
  const auto stock = make_optimizer(lookup(test, "optimizer").toStringRef(), p);
  const c10::IValue precision = lookup(test, "precision");
  rig::Optimizer optimizer(
      *stock,
      {.precision = rig::parse_precision(precision.isNone() ? "fp32" : precision.toStringRef()),
       .loss_scale = {.initial = number_or(test, "init_scale", 65536),
                      .growth_interval = std::llround(number_or(test, "growth_interval", 2000))},
       .fused = number_or(test, "fused", 1) != 0,
       .master_weights = number_or(test, "master_weights", 0) != 0});
  if (const auto state = lookup(test, "state"); !state.isNone()) optimizer.load_state_dict(state);
  const torch::Tensor x = lookup(test, "x").toTensor();
  const torch::Tensor y = lookup(test, "y").toTensor();
  std::vector<double> scales;
  c10::List<bool> skipped;
  for (int64_t step = 0; step < x.size(0); ++step) {
    const auto closure = [&] {
      optimizer.zero_grad();
      torch::Tensor loss;
      for (int64_t part = 0; part < x.size(1); ++part) {
        {
          const auto scope = optimizer.autocast();
          loss = torch::mse_loss(
              torch::linear(torch::linear(x[step][part], p[0], p[1]).tanh(), p[2], p[3]),
              y[step][part]);
        }
        optimizer.scale_loss(loss).backward();
      }
      if (const double most = number_or(test, "clip_norm", 0); most > 0)
        optimizer.clip_grad_norm(most);
      if (const double most = number_or(test, "clip_value", 0); most > 0)
        optimizer.clip_grad_value(most);
      return loss;
    };
    optimizer.step(closure);
    scales.push_back(optimizer.loss_scale());
    skipped.push_back(optimizer.step_was_skipped());
  }
  return rig::detail::make_dict(
      {{"params", p}, {"state", optimizer.state_dict()}, {"scales", scales}, {"skipped", skipped}});
}

}  // namespace

// in=FILE is a list of cases from torch.save, and out=FILE gets a result for each. A case has
// "optimizer", "params" (w1, b1, w2, b2 of a tanh MLP), and "x" and "y" as [step, part, row, ...],
// where the gradients of a step's parts add up. It may have "state" (Python's state_dict(), which
// also sets the options), "fused", "master_weights", "precision", "init_scale", "growth_interval",
// "clip_norm" and "clip_value". A result has "params", "state", and each step's "scales" and
// "skipped".
void optimize(const Args& args) {
  const auto results = rig::detail::make_list();
  const c10::IValue cases = rig::load_object(args.text("in"));
  for (const c10::IValue& test : cases.toListRef()) results.push_back(optimize_case(test));
  rig::save_object(results, args.text("out"));
}

// Trains the MLP whose weights are in model=FILE with AdamW(lr=0.01) and a squared error, on the
// tensors "x" and "y" of data=FILE, as [step, row, ...]. Each rank takes every size-th row, and
// saves its weights to out=PREFIX + rank + ".safetensors", and rank 0 its losses to PREFIX +
// "losses.safetensors". Options: sharded and clip, and those of wrap() and team_of().
void train(const Args& job_args) {
  namespace nn = torch::nn;
  Args args = job_args;
  const rig::Communicator team = team_of(args);
  const auto weights = rig::load_tensors(args.text("model"));
  const int64_t width = weights["3.bias"].numel();
  const bool has_norm = weights.contains("1.weight");
  nn::Sequential net(nn::Linear(nn::LinearOptions(7, width).bias(!has_norm)));
  net->push_back(has_norm ? nn::AnyModule(nn::BatchNorm1d(width)) : nn::AnyModule(nn::Identity()));
  net->extend(
      *nn::Sequential(nn::Tanh(), nn::Linear(width, width), nn::Tanh(), nn::Linear(width, 3)));
  rig::move_to(net, weights["3.bias"].scalar_type());
  rig::load_state_dict(net, weights);
  if (team.rank() > 0) rig::parameters(net)[0].detach().add_(1);  // The wrapper must undo this.
  const auto model = wrap(args, net, team);
  optim::AdamW adamw(rig::parameters(net), 0.01);
  rig::Optimizer optimizer(adamw, {.sharded = args.flag("sharded")});
  const auto data = rig::load_tensors(args.text("data"));
  std::vector<torch::Tensor> losses;
  for (int64_t step = 0; step < data["x"].size(0); ++step) {
    const auto own = [&](const char* name) {
      return data[name][step].slice(0, team.rank(), {}, team.size()).to(team.device());
    };
    optimizer.zero_grad();
    losses.emplace_back(torch::mse_loss(model(own("x")), own("y"))).backward();
    if (args.real("clip") > 0) optimizer.clip_grad_norm(args.real("clip"));
    optimizer.step();
  }
  const rig::Gathered whole(net);
  rig::save(net, c10::str(args.text("out"), team.rank(), ".safetensors"));
  if (team.rank() == 0)
    rig::save_tensors({{"losses", torch::stack(losses)}}, args.text("out") + "losses.safetensors");
  rig::rank_zero_print("transport=", team.transport());
}
