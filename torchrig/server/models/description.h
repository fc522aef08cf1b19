#pragma once

#include <filesystem>

#include "torchrig/io/json.h"
#include "torchrig/server/scheduling/binding.h"

namespace torchrig::detail {

/// What the optional files beside a model say: Triton's config.pbtxt, and our JSON.
struct Description {
  /// An input and an output that carry a sequence's state. Both may be the start of dotted names.
  struct StatePair {
    std::string input;
    std::string output;
    /// The dtype and shape of its first value, if the model's signature is not to give them.
    std::optional<ServedTensor> first = {};
  };

  /// Which of the versions in the folder are served.
  struct VersionPolicy {
    size_t newest = SIZE_MAX;
    std::optional<std::vector<std::string>> only = {};
  };

  /// Both throw Error, with the path, unless the file is well formed and can be followed.
  static Description read_triton_config(const std::filesystem::path& path);
  void add_json(const std::filesystem::path& path);

  std::optional<int64_t> max_batch;
  bool is_stateful = false;
  bool has_shared_state = false;
  /// For the main method. They have no targets or places yet.
  std::optional<std::vector<InputPort>> inputs;
  std::optional<std::vector<OutputPort>> outputs;
  std::vector<StatePair> state;
  std::optional<Seconds> sequence_idle_time;
  bool is_kept_warm = false;
  bool is_pinned = false;

  /// The keys for text, as they are. A variant's go over its base's.
  Json text = Json::object();

  // These are a variant's.
  std::string base;
  std::string base_version;
  bool follows_base = false;
  std::optional<std::string> prefix;

  // These come only from Triton's.
  bool is_tritons = false;
  int64_t max_batch_size = 0;
  std::vector<InputPort> controls;
  std::string filename;
  /// Whether model.pt comes before model.pt2.
  bool prefers_script = false;
  VersionPolicy versions;
};

}  // namespace torchrig::detail
