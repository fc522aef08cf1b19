#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/io/json.h"

namespace torchrig::detail {

constexpr const char* kAdapterConfig = "adapter_config.json";

/// What peft's adapter_config.json says of a LoRA adapter. Names are those of the model that it was
/// trained on, with no prefix.
class LoraConfig {
 public:
  /// Both throw Error, with the path, for an option that would change answers and is not followed.
  static LoraConfig read(const std::filesystem::path& path);
  LoraConfig(std::string text, const std::filesystem::path& path);

  const std::string& text() const { return text_; }
  bool targets(const std::string& layer) const;
  int64_t rank_of(const std::string& layer) const;
  /// What the layer's update is multiplied by.
  double scale_of(const std::string& layer) const;
  /// Whether the module itself is among modules_to_save.
  bool saves_whole(const std::string& module) const;

  bool use_dora = false;
  bool lora_bias = false;
  bool fan_in_fan_out = false;

 private:
  using Matcher = std::function<bool(const std::string&)>;
  /// The first that matches counts.
  using ByPattern = std::vector<std::pair<Matcher, double>>;

  void read_choice_of_layers(const Json& json);

  std::string text_;
  Matcher is_target_;
  Matcher is_excluded_;
  ByPattern ranks_;
  ByPattern alphas_;
  bool use_rslora_ = false;
  std::vector<std::string> modules_to_save_;
};

}  // namespace torchrig::detail
