#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "benchmarks/measure.h"
#include "tests/scenario/scenario.h"

namespace {

namespace nn = torch::nn;

// The target's last column is the sample's index.
struct NoisyPoints : torch::data::datasets::Dataset<NoisyPoints> {
  torch::data::Example<> get(size_t index) override {
    const auto place = static_cast<double>(index);
    const torch::Tensor x = torch::arange(6.0).mul(place).sin();
    const double shift = std::normal_distribution<double>(0, 0.01)(rig::random_engine());
    return {x + 0.05 * torch::randn(6) + shift, torch::stack({x.sum(), torch::tensor(place)})};
  }
  std::optional<size_t> size() const override { return 101; }
};

}  // namespace

// Prints "ready rank=R pid=P", and trains for steps=N (5) with delay_ms=D between steps. At step 2,
// rank=R does kind=K: die (SIGKILL), stop (SIGSTOP), stuck (sleeps), throw, early (leaves the
// loop), barrier or all_reduce (an extra call), or size (all ranks reduce, it with another size).
// With kind=model its second layer is wider. With bn=1 the model has a BatchNorm. With kind=receive
// it waits for a message that nobody sends. See team_of() for teams; R is a rank of the world.
// With device=1 it runs on the accelerator.
void fault(const Args& job_args) {
  Args args = job_args;
  const rig::Communicator team = team_of(args);
  const rig::World world;
  const std::string kind = args.text("kind");
  const bool faulty = world.rank() == args.integer("rank", -1);
  nn::Sequential net(nn::Linear(4, 4), nn::Linear(4, faulty && kind == "model" ? 5 : 4));
  if (args.flag("bn")) net->push_back(nn::BatchNorm1d(4));
  rig::move_to(net, world.device());
  const auto model = rig::make_ddp(net, team);
  std::cout << c10::str("ready rank=", world.rank(), " pid=", ::getpid(), '\n') << std::flush;
  for (int64_t step = 0; step < args.integer("steps", 5); ++step) {
    if (step == 2 && kind == "size") team.all_reduce(torch::ones(faulty ? 7 : 3));
    if (step == 2 && faulty) {
      if (kind == "die") std::raise(SIGKILL);
      if (kind == "stop") std::raise(SIGSTOP);
      if (kind == "stuck") std::this_thread::sleep_for(std::chrono::seconds(120));
      if (kind == "throw") throw std::runtime_error("the user's own failure");
      if (kind == "early") return;
      if (kind == "receive") team.receive(torch::ones(3), 0);
      if (kind == "barrier") team.barrier();
      if (kind == "all_reduce") team.all_reduce(torch::ones(3));
    }
    net->zero_grad();
    model(torch::randn({3, 4}, world.device())).square().sum().backward();
    std::this_thread::sleep_for(std::chrono::milliseconds(args.integer("delay_ms")));
  }
  team.barrier();
  rig::rank_zero_print("finished on ", world.device());
}

// A run with dropout, BatchNorm, augmentation and a scheduler, on 101 samples in batches of 4. It
// resumes from dir=FOLDER, saves there after every=N steps (1), and after epochs=N (2) writes
// out=FILE. Rank 0 prints "started step=S" and "finished step=S", or "terminated step=S" after a
// SIGTERM. With verbose=1 each rank prints "seen epoch=E samples=I J ...". It exits after
// stop_after=S steps. Unless the job was restarted, its last rank dies at crash_at=S, or calls a
// barrier of its own at stray_at=S. With from=CHECKPOINT it resumes from that one, and with
// resave=1 it saves what it resumed and exits. ema=1 adds the part "average", share=1 shares
// unchanged tensors and adds the constant part "table", and master=1 trains in bfloat16 with master
// weights. Other options: background, sharded, precision, keep, workers, delay_ms, width, and
// those of wrap().
void resumable_job(const Args& args) {
  const rig::World world({.device_type = torch::kCPU});
  rig::improve_reproducibility(7, {.per_rank = true});
  const int64_t width = args.integer("width", 32);
  nn::Sequential net(nn::Linear(6, width), nn::BatchNorm1d(width), nn::ReLU(), nn::Dropout(0.2),
                     nn::Linear(width, 1));
  const auto dtype = args.flag("master") ? torch::kBFloat16 : torch::kFloat;
  rig::move_to(net, dtype);
  const auto model = wrap(args, net, world);
  torch::optim::AdamW adamw(net->parameters(), 0.01);
  rig::Optimizer optimizer(adamw,
                           {.precision = rig::parse_precision(args.text("precision", "fp32")),
                            .loss_scale = {.growth_interval = 5},
                            .sharded = args.flag("sharded"),
                            .master_weights = args.flag("master")});
  torch::optim::StepLR schedule(adamw, 7, 0.97);
  auto loader = rig::make_loader(
      NoisyPoints(),
      {.batch_size = 4, .shuffle = true, .workers = static_cast<int>(args.integer("workers", 1))});
  rig::Ema ema(net, 0.9);
  nn::Module table;
  table.register_buffer("values", torch::arange(20000.0));
  rig::Checkpoints checkpoints(args.text("dir"),
                               {.keep = static_cast<int>(args.integer("keep", 2)),
                                .background = args.flag("background"),
                                .save_on_sigterm = true,
                                .share_unchanged = args.flag("share")},
                               net, optimizer, schedule, loader);
  if (args.flag("ema")) checkpoints.add("average", ema);
  if (args.flag("share")) checkpoints.add("table", table);
  int64_t step = 0;
  double loss_sum = 0;
  checkpoints.track("step", step);
  checkpoints.track("loss_sum", loss_sum);
  if (args.text("from").empty()) {
    checkpoints.resume();
  } else {
    checkpoints.resume_from(args.text("from"));
  }
  rig::rank_zero_print("started step=", step);
  if (args.flag("resave")) return checkpoints.save();
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const bool may_crash =
      world.rank() + 1 == world.size() && (restarts == nullptr || restarts == std::string("0"));

  while (loader.epoch() < args.integer("epochs", 2)) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      torch::Tensor loss;
      {
        const auto scope = optimizer.autocast();
        loss = torch::mse_loss(model(batch.data.to(dtype)).squeeze(1),
                               batch.target.select(1, 0).to(dtype));
      }
      optimizer.scale_loss(loss).backward();
      optimizer.clip_grad_norm(1);
      optimizer.step();
      schedule.step();
      ema.update();
      loss_sum +=
          loss.item<double>() + (std::rand() % 3) + static_cast<double>(rig::random_engine()() % 3);
      if (args.flag("verbose")) {
        std::string line = c10::str("seen epoch=", loader.epoch(), " samples=");
        for (const auto& row : batch.target.unbind()) line += c10::str(row[1].item<int64_t>(), ' ');
        std::cout << line + '\n' << std::flush;
      }
      if (++step == args.integer("crash_at") && may_crash) std::raise(SIGKILL);
      if (step == args.integer("stray_at") && may_crash) world.barrier();
      if (checkpoints.save_if_terminated()) {
        rig::rank_zero_print("terminated step=", step);
        return;
      }
      if (step % args.integer("every", 1) == 0) checkpoints.save({{"loss", loss.item<double>()}});
      if (step == args.integer("stop_after")) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(args.integer("delay_ms")));
    }
  }
  checkpoints.wait();
  const rig::Gathered weights(net);
  const rig::Gathered averages(ema.averages());
  auto result = rig::state_dict(net);
  if (args.flag("ema")) {
    for (const auto& item : rig::state_dict(ema.averages()))
      result.insert("average." + item.key(), *item);
  }
  result.insert("loss_sums", world.concatenate(torch::tensor(loss_sum, torch::kDouble)));
  if (world.rank() == 0) rig::save_tensors(result, args.text("out"));
  rig::rank_zero_print("finished step=", step);
}

// Takes a sharded AdamW step on weights of mib=N MiB, and saves into dir=FOLDER. Each rank prints
// "rank=R added_mib=M", which is how far the save raised its memory at most. Option: background.
void save_memory(const Args& args) {
  // A cache of freed blocks would hide what the save allocates.
  const rig::World world({.device_type = torch::kCPU, .keep_freed_memory = false});
  nn::Module net;
  for (const char* name : {"a", "b"})
    net.register_parameter(name, torch::ones({args.integer("mib"), 1 << 17}));
  torch::optim::AdamW adamw(net.parameters());
  rig::Optimizer optimizer(adamw, {.sharded = true});
  for (const auto& parameter : net.parameters()) parameter.sum().backward();
  optimizer.step();
  rig::Checkpoints checkpoints(args.text("dir"), {.background = args.flag("background")}, net,
                               optimizer);
  reset_peak_memory();
  const double before = memory_mib("VmRSS");
  checkpoints.save();
  checkpoints.wait();
  std::cout << c10::str("rank=", world.rank(), " added_mib=", memory_mib("VmHWM") - before, '\n');
}
