// Runs a published model as a plain C++ module, and saves it for Python again.

#include <iostream>

#include <CLI/CLI.hpp>
#include <torchrig/torchrig.h>

#include "models/gpt2.h"
#include "models/resnet.h"

namespace rig = torchrig;

namespace {

struct Settings {
  std::string model;
  std::string weights;
  std::string input;
  std::string logits;
  std::string save;
};

template <typename Net>
void run(Net net, const Settings& settings, const rig::LoadOptions& load = {}) {
  rig::load(net, settings.weights, load);
  std::cout << settings.model << ": " << rig::count_parameters(net) << " parameters\n";
  const rig::Evaluation scope(net);
  if (!settings.input.empty()) {
    rig::save_tensors({{"logits", net(rig::TensorFile(settings.input).read("input"))}},
                      settings.logits);
  }
  if (!settings.save.empty()) rig::save(net, settings.save);
}

template <typename Net, typename... Args>
Net uninitialised(Args... args) {
  const rig::SkipInit scope;
  return Net(args...);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Loads a published model into a C++ module.");
  app.add_option("MODEL", settings.model)
      ->required()
      ->check(CLI::IsMember({"distilgpt2", "resnet18", "resnet50"}));
  app.add_option("WEIGHTS", settings.weights, "Its downloaded folder or file")->required();
  auto* logits =
      app.add_option("--logits", settings.logits, "Where to write the tensor \"logits\"");
  app.add_option("--input", settings.input, "A file with the tensor \"input\"")->needs(logits);
  app.add_option("--save", settings.save, "Where to save the weights again");
  CLI11_PARSE(app, argc, argv);
  if (settings.model == "distilgpt2") {
    run(uninitialised<Gpt2>(), settings, Gpt2Impl::load_options());
  } else {
    run(uninitialised<ResNet>(settings.model == "resnet18" ? 18 : 50), settings);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "pretrained: " << error.what() << '\n';
  return 1;
}
