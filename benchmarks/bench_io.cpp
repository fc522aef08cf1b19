// Our side of bench_io.py: bench io tensors|module|save PATH MATRICES.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_io {

namespace {

using nlohmann::json;

torch::nn::ModuleList make_model(int64_t matrices) {
  const rig::SkipInit scope;
  torch::nn::ModuleList net;
  for (int64_t i = 0; i < matrices; ++i)
    net->push_back(torch::nn::Linear(torch::nn::LinearOptions(2048, 2048).bias(false)));
  for (const auto& p : net->parameters()) p.detach().zero_();
  return net;
}

double touch(const rig::NamedTensors& tensors) {
  double sum = 0;
  for (const auto& item : tensors) sum += item->sum().item<double>();
  return sum;
}

json measure(const std::string& mode, const std::string& path, int64_t matrices) {
  // Both sides start their threads beforehand.
  torch::ones(1 << 20).sum();
  double sum = 0;
  if (mode == "tensors") {
    rig::NamedTensors tensors;
    const double time = milliseconds([&] { sum = touch(tensors = rig::load_tensors(path)); });
    return {{"ms", time}, {"sum", sum}};
  }
  auto net = make_model(matrices);
  if (mode == "module") {
    reset_peak_memory();
    const double before = memory_mib("VmRSS");
    const double time = milliseconds([&] { rig::load(net, path); });
    return {{"ms", time},
            {"extra_mib", memory_mib("VmHWM") - before},
            {"sum", touch(rig::state_dict(net))}};
  }
  json result;
  for (const bool background : {false, true}) {
    rig::Checkpoints checkpoints(std::filesystem::path(path) / c10::str(background),
                                 {.keep = 1, .background = background}, net);
    for (const char* which : {" first", ""}) {
      result[c10::str(background ? "background" : "synced", which)] =
          milliseconds([&] { checkpoints.save(); });
      checkpoints.wait();
    }
  }
  std::filesystem::remove_all(std::filesystem::path(path) / "0");
  std::filesystem::remove_all(std::filesystem::path(path) / "1");
  return result;
}

}  // namespace

int run(char** argv) {
  const rig::CpuTuning tuning;
  std::cout << measure(argv[1], argv[2], std::stoll(argv[3])) << '\n';
  return 0;
}

}  // namespace bench_io
