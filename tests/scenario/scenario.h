#pragma once

#include <map>
#include <string>

#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;

/// The key=value words of the command line.
struct Args {
  std::map<std::string, std::string> values;

  std::string text(const std::string& key, const std::string& otherwise = "") const {
    return values.contains(key) ? values.at(key) : otherwise;
  }
  double real(const std::string& key, double otherwise = 0) const {
    return values.contains(key) ? std::stod(values.at(key)) : otherwise;
  }
  int64_t integer(const std::string& key, int64_t otherwise = 0) const {
    return values.contains(key) ? std::stoll(values.at(key)) : otherwise;
  }
  bool flag(const std::string& key) const { return integer(key) != 0; }
};

/// The world, or with teams=N the ranks that have this one's remainder by N. That replaces the word
/// COLOR in the values.
inline rig::Communicator team_of(Args& args) {
  const rig::World world(
      {.device_type = args.flag("device") ? std::nullopt : std::optional(torch::kCPU)});
  if (!args.flag("teams")) return world;
  const int64_t color = world.rank() % args.integer("teams");
  for (auto& [key, value] : args.values) {
    if (const size_t at = value.find("COLOR"); at != std::string::npos)
      value.replace(at, 5, std::to_string(color));
  }
  return world.split(color);
}

/// Calls `net` through make_ddp(), or with fully=1 through fully_shard(), in small blocks. With
/// replicas=N that shards within N teams of neighbours.
inline std::function<torch::Tensor(const torch::Tensor&)> wrap(const Args& args,
                                                               const torch::nn::Sequential& net,
                                                               const rig::Communicator& ranks) {
  const bool syncs = !args.flag("local_bn");
  const bool compresses = args.flag("compress");
  if (!args.flag("fully"))
    return rig::make_ddp(net, ranks, {.sync_batch_norm = syncs, .compress_gradients = compresses});
  const int64_t replicas = args.integer("replicas", 1);
  return rig::fully_shard(
      net, replicas > 1 ? ranks.split(ranks.rank() * replicas / ranks.size()) : ranks,
      {.block_bytes = 1024, .sync_batch_norm = syncs, .compress_gradients = compresses});
}

void train(const Args& job_args);
void train_script(const Args& args);
void tokenize(const Args& args);
void recomputed(const Args& args);
void scheduled(const Args& args);
void averaged(const Args& args);
void optimize(const Args& args);
void fault(const Args& job_args);
void sharded_fault(const Args& args);
void starved(const Args& args);
void capped(const Args& args);
void resumable_job(const Args& args);
void save_memory(const Args& args);
void load_files(const Args& args);
void run_exported(const Args& args);
void train_lora(const Args& args);
void mixed_variants(const Args& args);
