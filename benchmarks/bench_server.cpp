// What bench_server.py compares the server with: bench server resident|evicted|first FOLDER NAME.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_server {

int run(char** argv) {
  const rig::CpuTuning tuning;
  const std::string mode = argv[1];
  const std::string stem = std::filesystem::path(argv[2]) / argv[3];
  const std::string path = stem + ".pt2";
  const at::Tensor input = rig::TensorFile(stem + ".safetensors").read("input");
  double time = 0;
  if (mode == "evicted") {
    rig::ModelPool pool({.capacity_bytes = 450 << 20});
    const auto add = [&] {
      return pool.add(rig::load_exported(path, {.load_weights = false}), path);
    };
    const std::array models{add(), add()};
    size_t turn = 0;
    time = median_milliseconds(20, [&] { models[turn++ % 2](input); });
  } else {
    auto net = rig::load_exported(path);
    const rig::Evaluation scope(net);
    net(input);
    if (mode == "resident") time = median_milliseconds(2000, [&] { net(input); });
  }
  std::cout << (mode == "first" ? nlohmann::json::object() : nlohmann::json{{"ms", time}}) << '\n'
            << std::flush;
  return 0;
}

}  // namespace bench_server
