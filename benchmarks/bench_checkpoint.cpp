// Our side of bench_checkpoint.py: bench checkpoint MODE FOLDER COUNT. The modes tensors, values,
// numbers and checkpoints time COUNT of those. The modes whole and shared save an adapter on a base
// of COUNT frozen matrices.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_checkpoint {

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

void take_step(const torch::nn::Module& net, rig::Optimizer& optimizer) {
  for (const auto& p : rig::parameters(net, rig::Only::Trainable))
    p.mutable_grad() = torch::randn_like(p);
  optimizer.step();
}

json measure_growth(const std::string& mode, const fs::path& folder, int64_t count) {
  const auto count_of = [&](const char* what) { return mode == what ? count : 1; };
  torch::nn::Module net;
  for (int64_t i = 0; i < count_of("tensors"); ++i)
    net.register_parameter(c10::str("p", i), torch::randn(256));
  torch::optim::AdamW adamw(net.parameters());
  rig::Optimizer optimizer(adamw);
  take_step(net, optimizer);
  std::vector<double> values(count_of("values"), 0.5);
  std::vector<double> numbers(count_of("numbers"), 0.5);
  rig::Checkpoints checkpoints(folder, {.keep = 0}, net, optimizer);
  for (size_t i = 0; i < values.size(); ++i) checkpoints.track(c10::str("v", i), values[i]);
  checkpoints.track("numbers", numbers);
  const double saving = milliseconds([&] {
    for (int64_t i = 0; i < count_of("checkpoints"); ++i) checkpoints.save();
  });
  return {{"save", saving}, {"resume", milliseconds([&] { checkpoints.resume(); })}};
}

// Of the files that no other checkpoint has.
double own_megabytes(const fs::path& checkpoint) {
  double bytes = 0;
  for (const auto& file : fs::directory_iterator(checkpoint)) {
    if (file.hard_link_count() == 1) bytes += static_cast<double>(file.file_size());
  }
  return bytes / 1e6;
}

json measure_adapter(bool share, const fs::path& folder, int64_t matrices) {
  constexpr int64_t kWidth = 2048;
  constexpr int64_t kRank = 2;
  torch::nn::Module net;
  for (int64_t i = 0; i < matrices; ++i) {
    net.register_parameter(c10::str("base", i), torch::randn({kWidth, kWidth}), false);
    net.register_parameter(c10::str("down", i), torch::randn({kRank, kWidth}));
    net.register_parameter(c10::str("up", i), torch::zeros({kWidth, kRank}));
  }
  torch::optim::AdamW adamw(rig::parameters(net, rig::Only::Trainable));
  rig::Optimizer optimizer(adamw);
  rig::Checkpoints checkpoints(folder, {.keep = 2, .share_unchanged = share}, net, optimizer);
  json result{{"adapter_mb",
               static_cast<double>(rig::count_parameters(net, rig::Only::Trainable)) * 4 / 1e6}};
  for (const char* which : {"first", "later"}) {
    take_step(net, optimizer);
    result[which] = milliseconds([&] { checkpoints.save(); });
    result[c10::str(which, "_mb")] = own_megabytes(rig::list_checkpoints(folder).back().path);
  }
  result["resume"] = milliseconds([&] { checkpoints.resume(); });
  return result;
}

json measure(const std::string& mode, const fs::path& folder, int64_t count) {
  return mode == "whole" || mode == "shared" ? measure_adapter(mode == "shared", folder, count)
                                             : measure_growth(mode, folder, count);
}

}  // namespace

int run(char** argv) {
  const rig::CpuTuning tuning;
  std::cout << measure(argv[1], argv[2], std::stoll(argv[3])) << '\n';
  return 0;
}

}  // namespace bench_checkpoint
