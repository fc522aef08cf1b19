// Adapters on an exported program. Each scenario takes program=FILE, inputs=FILE and out=FOLDER.

#include <ranges>

#include "tests/scenario/scenario.h"

namespace {

std::vector<std::string> words_in(const std::string& list) {
  std::vector<std::string> words;
  for (const auto word : std::views::split(list, ',')) words.emplace_back(word.begin(), word.end());
  return words;
}

std::vector<rig::Named> named_inputs(const Args& args) {
  std::vector<rig::Named> inputs;
  for (const auto& item : rig::load_tensors(args.text("inputs")))
    inputs.push_back({item.key(), *item});
  return inputs;
}

torch::Tensor logits_in(const c10::IValue& result) {
  return (result.isTensor() ? result : result.toGenericDict().at("logits")).toTensor();
}

void save_logits(const torch::Tensor& logits, const Args& args) {
  std::filesystem::create_directories(args.text("out"));
  rig::save_tensors({{"logits", logits.detach()}}, args.text("out") + "/logits.safetensors");
}

}  // namespace

// Adds an adapter, or loads each of load=FOLDER,..., takes steps=N of SGD, and saves it.
void train_lora(const Args& args) {
  const rig::World world({.device_type = torch::kCPU});
  auto net = rig::load_exported(args.text("program"));
  torch::manual_seed(args.integer("seed"));
  for (const std::string& folder : words_in(args.text("load")))
    net->load_lora(folder, {.follow_base = args.flag("follow")});
  if (args.text("load").empty()) {
    net->add_lora({.target_modules = words_in(args.text("target_modules")),
                   .r = args.integer("r"),
                   .lora_alpha = args.real("lora_alpha"),
                   .use_rslora = args.flag("use_rslora"),
                   .use_dora = args.flag("use_dora"),
                   .modules_to_save = words_in(args.text("modules_to_save")),
                   .prefix = args.text("prefix")});
  }
  if (!args.text("recompute").empty()) net->recompute(args.text("recompute"));
  std::optional<decltype(rig::fully_shard(net))> sharded;
  if (world.size() > 1) sharded.emplace(rig::fully_shard(net, {.block_bytes = 100}));
  const std::vector<rig::Named> inputs = named_inputs(args);
  const auto logits = [&] { return logits_in(sharded ? (*sharded)(inputs) : net(inputs)); };

  torch::optim::SGD sgd(rig::parameters(net, rig::Only::Trainable), 0.1);
  rig::Optimizer optimizer(sgd);
  for (int64_t step = 0; step < args.integer("steps"); ++step) {
    optimizer.zero_grad();
    logits().sin().mean().backward();
    optimizer.step();
  }
  net->save_lora(args.text("out"));
  if (!args.text("merged").empty()) net->save_program(args.text("merged"));
  if (args.flag("freeze")) net->freeze();
  const torch::NoGradGuard no_grad;
  if (const torch::Tensor last = logits(); world.rank() == 0) save_logits(last, args);
}

// One call in a pool, with variants=FOLDER,... for the rows. "base" is the base itself.
void mixed_variants(const Args& args) {
  rig::ModelPool pool({.capacity_bytes = args.integer("capacity", 1 << 20)});
  auto net = rig::load_exported(args.text("program"));
  const auto base = pool.add(args.flag("freeze") ? net->freeze() : net, args.text("program"));
  std::vector<rig::ModelHandle<rig::ExportedImpl>> rows;
  for (const std::string& folder : words_in(args.text("variants")))
    rows.push_back(folder == "base" ? base : pool.add_variant(base, folder));
  const rig::NamedTensors inputs = rig::load_tensors(args.text("inputs"));
  save_logits(logits_in(rig::call_mixed(rows, rig::Named{"input_ids", inputs["input_ids"]},
                                        rig::Named{"attention_mask", inputs["attention_mask"]})),
              args);
}
