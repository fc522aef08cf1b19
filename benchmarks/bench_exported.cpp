// Our side of bench_exported.py: bench exported latency|first FOLDER.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_exported {

int run(char** argv) {
  const rig::CpuTuning tuning;
  const std::filesystem::path folder = argv[2];
  auto net = rig::load_exported(folder / "model.pt2");
  const rig::NamedTensors inputs = rig::load_tensors(folder / "input.safetensors");
  const rig::Evaluation scope(net);
  const auto call = [&] {
    return net(inputs["input_ids"], inputs["attention_mask"]).toTuple()->elements()[0].toTensor();
  };
  nlohmann::json result{{"mean", call().abs().mean().item<double>()}};
  if (std::string(argv[1]) == "latency") result["ms"] = median_milliseconds(500, call);
  std::cout << result << '\n' << std::flush;
  return 0;
}

}  // namespace bench_exported
