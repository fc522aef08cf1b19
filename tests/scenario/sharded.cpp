#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include <ATen/record_function.h>

#include "benchmarks/measure.h"
#include "tests/scenario/scenario.h"

namespace {

// The next fused step on this thread ends the process.
void break_next_step() {
  at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "aten::_fused_sgd_") std::raise(SIGKILL);
        return nullptr;
      }));
}

}  // namespace

// Trains a fully sharded model. After one step, rank=R does kind=K alone: evaluate, save (to
// out=FILE), gather, branch (a layer more before BatchNorm), or die (in its next step). A rank that
// fails in a step prints what it is then told of a weight.
void sharded_fault(const Args& args) {
  namespace nn = torch::nn;
  const rig::World world({.device_type = torch::kCPU});
  const std::string kind = world.rank() == args.integer("rank") ? args.text("kind") : "";
  nn::Sequential net(nn::Linear(40, 40), nn::BatchNorm1d(40), nn::Linear(40, 40));
  const auto model = rig::fully_shard(net, {.block_bytes = 1024});
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  const auto backward = [&](bool branches) {
    const torch::Tensor x = torch::randn({3, 40});
    model.run([&] { return net->forward(branches ? net->at<nn::LinearImpl>(2).forward(x) : x); })
        .sum()
        .backward();
  };
  backward(false);
  optimizer.step();
  if (kind == "evaluate") {
    const rig::Evaluation scope(net);
    model(torch::randn({3, 40}));
  }
  if (kind == "save") rig::save(net, args.text("out"));
  if (kind == "gather") static_cast<void>(model.gather());
  if (kind == "die") break_next_step();
  world.barrier();
  backward(kind == "branch");
  try {
    optimizer.step();
  } catch (const rig::Error&) {
    try {
      std::cout << net->parameters()[0].sum().item<float>() << '\n';
    } catch (const c10::Error& error) {
      std::cout << error.what_without_backtrace() << '\n';
    }
    throw;
  }
  world.barrier();
  rig::rank_zero_print("finished");
}

// With no more than cap_mib=N of private memory on top of what it has at the start, builds layers=L
// of 4 MiB each, trains them, and saves them to out=FILE and as a checkpoint in dir=FOLDER. It then
// loads that file again. Rank 0 prints each loss. Option: ddp.
void capped(const Args& args) {
  namespace nn = torch::nn;
  const rig::World world({.device_type = torch::kCPU});
  const auto most = static_cast<rlim_t>((memory_mib("VmData") + args.real("cap_mib")) * (1 << 20));
  const rlimit limit{most, most};
  if (::setrlimit(RLIMIT_DATA, &limit) != 0) throw rig::Error("cannot set the cap");
  torch::manual_seed(0);
  const auto build = [&] {
    nn::Sequential net;
    for (int64_t i = 0; i < args.integer("layers"); ++i) net->push_back(nn::Linear(1024, 1024));
    return net;
  };
  const auto train = [&](const auto& model) {
    torch::optim::SGD sgd(model->parameters(), 10);
    rig::Optimizer optimizer(sgd);
    const torch::Tensor x = torch::ones({2, 1024});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      const torch::Tensor loss = model(x).sub(1).square().mean();
      rig::rank_zero_print("loss=", loss.item<double>());
      if (step == 1) {
        rig::save(model, args.text("out"));
        rig::Checkpoints(args.text("dir"), {}, model, optimizer).save();
      }
      loss.backward();
      optimizer.step();
      if (step == 1) rig::load(model, args.text("out"));
    }
  };
  args.flag("ddp") ? train(rig::make_ddp(build()))
                   : train(rig::fully_shard(build, {.block_bytes = 4 << 20}));
}
