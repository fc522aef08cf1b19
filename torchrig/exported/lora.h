#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torchrig {

/// The names are those of peft's LoraConfig.
struct LoraOptions {
  /// The linear layers, embeddings and convolutions to adapt. Each is the last parts of a name, as
  /// "query" is, or a whole name with `*`.
  std::vector<std::string> target_modules;
  int64_t r = 8;
  double lora_alpha = 8;
  bool use_rslora = false;
  bool use_dora = false;
  /// The last parts of the names of modules that are trained whole, such as a head.
  std::vector<std::string> modules_to_save = {};
  /// If the model was exported inside a wrapper, its name there. The saved names lack it.
  std::string prefix = {};
};

struct VariantOptions {
  /// Whether it may run on other weights of its base than those that it was made for.
  bool follow_base = false;
  /// What the base's names have before the variant's. By default, the one prefix that fits.
  std::optional<std::string> prefix = {};
};

}  // namespace torchrig
#pragma GCC visibility pop
