// Decodes greedily with the T5 from translate.py, whose two methods share one set of weights:
// translate t5.pt2 13959 1566 12 2968 10 37 629 19 1627 5 1

#include <iostream>

#include <CLI/CLI.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;

namespace {

struct Settings {
  std::string model;
  std::vector<int64_t> tokens;
  int64_t end = 1;
  int64_t most = 40;
};

void decode(const Settings& settings) {
  const auto net = rig::load_exported(settings.model);
  const rig::Evaluation scope(net);
  const auto step = net->method("step");
  c10::IValue last = net->method("start")(torch::tensor(settings.tokens).unsqueeze(0));
  for (int64_t count = 1;; ++count) {
    // The logits, and then what the next step takes after its token.
    std::vector<c10::IValue> values = last.toTupleRef().elements().vec();
    const torch::Tensor token = values[0].toTensor().argmax(1, /*keepdim=*/true);
    std::cout << token.item<int64_t>() << ' ' << std::flush;
    if (token.item<int64_t>() == settings.end || count == settings.most) break;
    values[0] = token;
    last = step(values);
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  Settings s;
  CLI::App app("Decodes with an exported T5, and prints the ids of the tokens.");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", s.model, "A file from translate.py")->required();
  app.add_option("TOKENS", s.tokens, "The ids of the input")->required();
  app.add_option("--end", s.end, "The id that ends the output");
  app.add_option("--most", s.most, "Tokens in the output")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  decode(s);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "translate: " << error.what() << '\n';
  return 1;
}
