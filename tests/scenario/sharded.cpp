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

void cap_private_memory(double more_mib) {
  const rlimit limit{static_cast<rlim_t>((memory_mib("VmData") + more_mib) * (1 << 20)),
                     RLIM_INFINITY};
  if (::setrlimit(RLIMIT_DATA, &limit) != 0) throw rig::Error("cannot set the cap");
}

}  // namespace

// Trains a fully sharded model. After one step, rank=R does kind=K alone: evaluate, save (to
// out=FILE), gather, branch (a layer more before BatchNorm), or die (in its next step).
// With kind=build it looks at a weight while a model is built. A rank that
// fails in a step prints what it is then told of a weight.
void sharded_fault(const Args& args) {
  namespace nn = torch::nn;
  const rig::World world({.device_type = torch::kCPU});
  const std::string kind = world.rank() == args.integer("rank") ? args.text("kind") : "";
  nn::Sequential net(nn::Linear(40, 40), nn::BatchNorm1d(40), nn::Linear(40, 40));
  const auto build = [&] {
    nn::Sequential large(nn::Linear(70, 70));
    large->push_back(nn::Linear(70, 70));  // Now the first is cut.
    if (kind == "build") large->parameters()[0].std();
    large->push_back(nn::Linear(70, 70));
    return large;
  };
  static_cast<void>(rig::fully_shard(build, {.block_bytes = 1024}));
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

// Trains a model with one large layer, and skips a batch that throws. At its second batch, rank=R
// has no memory left to gather that layer.
void starved(const Args& args) {
  namespace nn = torch::nn;
  const rig::World world({.device_type = torch::kCPU, .keep_freed_memory = false});
  nn::Sequential net(nn::Linear(8, 4096), nn::Linear(4096, 4096));
  const auto model = rig::fully_shard(net);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  const auto step = [&] {
    model(torch::ones({1, 8})).sum().backward();
    optimizer.step();
  };
  step();
  if (world.rank() == args.integer("rank")) {
    cap_private_memory(32);
    try {
      step();
    } catch (const c10::Error&) {
      cap_private_memory(1024);
      std::cout << "skipped\n";
    }
  }
  step();
}

// With no more than cap_mib=N of private memory on top of what it has at the start, builds layers=L
// of 4 MiB each and takes a step. It saves them to out=FILE and as a checkpoint in dir=FOLDER, and
// after another step loads that file, or with adamw=1 resumes. Rank 0 prints each loss, and the
// memory that all ranks together have added. Option: ddp.
void capped(const Args& args) {
  namespace nn = torch::nn;
  const rig::World world({.device_type = torch::kCPU});
  const double idle = memory_mib("Pss", "/proc/self/smaps_rollup");
  cap_private_memory(args.real("cap_mib"));
  torch::manual_seed(0);
  const auto build = [&] {
    nn::Sequential net;
    for (int64_t i = 0; i < args.integer("layers"); ++i) net->push_back(nn::Linear(1024, 1024));
    return net;
  };
  const auto train = [&](const auto& model) {
    torch::optim::SGD sgd(model->parameters(), 10);
    torch::optim::AdamW adamw(model->parameters(), 1e-5);
    rig::Optimizer optimizer(args.flag("adamw") ? static_cast<torch::optim::Optimizer&>(adamw)
                                                : sgd);
    rig::Checkpoints checkpoints(args.text("dir"), model, optimizer);
    const auto loss = [&] {
      torch::Tensor value = model(torch::ones({2, 1024})).sub(1).square().mean();
      rig::rank_zero_print("loss=", value.item<double>());
      return value;
    };
    const auto step = [&] {
      optimizer.zero_grad();
      loss().backward();
      optimizer.step();
    };
    step();
    const auto added = torch::tensor(memory_mib("Pss", "/proc/self/smaps_rollup") - idle);
    rig::rank_zero_print("added_mib=", world.all_reduce(added).item<double>());
    rig::save(model, args.text("out"));
    checkpoints.save();
    step();
    args.flag("adamw") ? static_cast<void>(checkpoints.resume())
                       : static_cast<void>(rig::load(model, args.text("out")));
    loss();
  };
  args.flag("ddp") ? train(rig::make_ddp(build()))
                   : train(rig::fully_shard(build, {.block_bytes = 4 << 20}));
}
