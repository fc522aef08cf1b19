// The C++ side of the tests that need real processes: scenario NAME key=value...

#include <iostream>

#include "tests/scenario/scenario.h"

namespace {

// Prints what this rank found, after a sum over all ranks of rank + 1.
void info(const Args& /*args*/) {
  const rig::World world;
  const auto sum = world.all_reduce(torch::tensor(world.rank() + 1)).item<int64_t>();
  std::cout << c10::str("rank=", world.rank(), " size=", world.size(),
                        " local_rank=", world.local_rank(), " threads=", torch::get_num_threads(),
                        " sum=", sum, " transport=", world.transport(), " device=", world.device(),
                        '\n');
}

// Saves the first random draws after seed=N to out=FILE.
void draws(const Args& args) {
  rig::improve_reproducibility(args.integer("seed"));
  rig::save_tensors(
      {{"rand", torch::rand(5)}, {"randn", torch::randn(40)}, {"randperm", torch::randperm(9)}},
      args.text("out"));
}

// Logs loss = 1 / (step + 1) and name=NAME = step, for the steps from=A up to to=B, in dir=FOLDER.
void events(const Args& args) {
  rig::EventLog log = args.flag("append") ? rig::EventLog(args.text("dir"))
                                          : rig::EventLog(args.text("dir"), args.integer("from"));
  for (int64_t step = args.integer("from"); step < args.integer("to"); ++step) {
    const auto value = static_cast<double>(step);
    log.add({{"loss", 1 / (value + 1)}, {args.text("name", "step"), value}}, step);
  }
}

// Loads in=FILE, with key=KEY, into a model with a tied head, and saves that to out=FILE.
void reload(const Args& args) {
  torch::nn::Module module;
  module.register_module("embed", torch::nn::Embedding(256, 32));
  module.register_module("norm", torch::nn::BatchNorm1d(32));
  module.register_module("head", torch::nn::Linear(32, 256));
  rig::tie(module, "head.weight", "embed.weight");
  for (const auto& note : rig::load(module, args.text("in"), {.key = args.text("key")}).notes)
    std::cout << note << '\n';
  rig::save(module, args.text("out"));
}

// Copies the nested value in=FILE to out=FILE.
void copy_object(const Args& args) {
  rig::save_object(rig::load_object(args.text("in")), args.text("out"));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(const Args&)> scenarios{{"info", info},
                                                               {"draws", draws},
                                                               {"events", events},
                                                               {"reload", reload},
                                                               {"copy_object", copy_object},
                                                               {"train", train},
                                                               {"train_script", train_script},
                                                               {"recomputed", recomputed},
                                                               {"scheduled", scheduled},
                                                               {"averaged", averaged},
                                                               {"optimize", optimize},
                                                               {"fault", fault},
                                                               {"sharded_fault", sharded_fault},
                                                               {"starved", starved},
                                                               {"capped", capped},
                                                               {"load_files", load_files},
                                                               {"exported", run_exported},
                                                               {"lora", train_lora},
                                                               {"tokenize", tokenize},
                                                               {"mixed", mixed_variants},
                                                               {"job", resumable_job},
                                                               {"save_memory", save_memory}};
  Args args;
  for (int i = 2; i < argc; ++i) {
    const std::string word = argv[i];
    args.values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  scenarios.at(argc > 1 ? argv[1] : "")(args);
  return 0;
} catch (const std::exception& error) {
  std::cerr << c10::str("error: ", error.what(), '\n');
  return 1;
}
