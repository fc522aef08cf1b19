// Continues a prompt with an exported or tuned language model, by its likeliest tokens:
// generate FOLDER "Once upon a time"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;
namespace fs = std::filesystem;

namespace {

struct Settings {
  fs::path model;
  std::string prompt;
  int64_t tokens = 40;
  bool ids = false;
};

void continue_prompt(const Settings& settings) {
  const rig::CpuTuning tuning;
  const auto description =
      nlohmann::json::parse(std::ifstream(settings.model / "model.json"), nullptr, false);
  if (!description.contains("cache")) {
    throw rig::Error(settings.model.string() +
                     " has no language model with a cache. Make one with `torchrig "
                     "export`.");
  }
  const auto [layers, heads, width] = description["cache"].get<std::array<int64_t, 3>>();
  const auto stop_ids = description.value("stop_ids", std::vector<int64_t>());
  const int64_t most = description.at("max_length");

  const rig::Tokenizer tokenizer(settings.model);
  std::vector<int64_t> ids = tokenizer.encode(settings.prompt);
  if (ids.empty() || std::ssize(ids) + settings.tokens > most) {
    throw rig::Error(c10::str("The prompt has ", ids.size(), " tokens. It needs one, and with ",
                              "--tokens it may have ", most, " at most."));
  }

  auto net = rig::load_exported(settings.model / "model.pt2");
  const rig::Evaluation scope(net);
  const rig::ExportedMethod decode = net->method("decode");
  torch::Tensor cache = torch::zeros({layers, 2, 1, heads, 0, width});
  torch::Tensor input = torch::tensor(ids).unsqueeze(0);
  for (int64_t i = 0; i < settings.tokens; ++i) {
    const auto results = decode(input, cache).toTuple();
    input = results->elements()[0].toTensor().argmax(1, /*keepdim=*/true);
    cache = results->elements()[1].toTensor();
    ids.push_back(input.item<int64_t>());
    if (std::ranges::count(stop_ids, ids.back()) > 0) break;
  }
  std::cout << (settings.ids ? nlohmann::json(ids).dump() : tokenizer.decode(ids)) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Continues a prompt greedily, with a cache.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A folder from `torchrig export` or finetune_exported")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("PROMPT", s.prompt)->required();
  app.add_option("--tokens", s.tokens, "The most to add")->check(CLI::Range(1, 1 << 20));
  app.add_flag("--ids", s.ids, "Print the ids in place of the text");
  CLI11_PARSE(app, argc, argv);
  continue_prompt(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "generate: " << error.what() << '\n';
  return 1;
}
