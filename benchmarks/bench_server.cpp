// What bench_server.py compares the server with: bench server resident|evicted|first FOLDER NAME.
// And one thread's time for a list of texts: bench server tokenizer TOKENIZER_JSON TEXTS_JSON.

#include <fstream>
#include <iostream>

#include <nlohmann/json.hpp>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_server {

int time_tokenizer(const char* path, const char* texts_path) {
  const rig::Tokenizer tokenizer(path);
  const std::vector<std::string> texts = nlohmann::json::parse(std::ifstream(texts_path));
  size_t tokens = 0;
  const double time = median_milliseconds(9, [&] {
    tokens = 0;
    for (const std::string& text : texts) tokens += tokenizer.encode(text).size();
  });
  std::cout << nlohmann::json{{"ms", time}, {"tokens", tokens}} << '\n' << std::flush;
  return 0;
}

int run(char** argv) {
  const rig::CpuTuning tuning;
  const std::string mode = argv[1];
  if (mode == "tokenizer") return time_tokenizer(argv[2], argv[3]);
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
