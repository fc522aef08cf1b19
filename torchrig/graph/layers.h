#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace torchrig::detail {

/// The tree of modules that a program had in Python. The root is 0, and a parent comes before its
/// children.
class Layers {
 public:
  struct Layer {
    std::string name;
    uint32_t parent = 0;
    /// Known only for one that the graph runs.
    std::string class_name = "Module";
    bool is_training = true;
    bool is_batch_norm = false;
    bool has_sparse_gradient = false;

    std::string key() const { return name.substr(name.rfind('.') + 1); }
  };

  /// `path` is for messages.
  explicit Layers(std::filesystem::path path = {}) : path_(std::move(path)) {}

  /// Adds it and its parents, unless they are there.
  uint32_t add(const std::string& name);
  std::optional<uint32_t> find(const std::string& name) const;

  /// The layers in a node's nn_module_stack, whose classes it takes note of. Empty if it has none.
  /// `prefix` comes before each name, and ends with a dot.
  std::vector<uint32_t> enter(std::string_view stack, const std::string& prefix);

  size_t size() const { return all_.size(); }
  Layer& operator[](size_t index) { return all_[index]; }
  const Layer& operator[](size_t index) const { return all_[index]; }
  /// For a message.
  std::string describe(size_t index) const;

 private:
  std::filesystem::path path_;
  std::vector<Layer> all_{Layer{.name = "", .class_name = "Exported"}};
  std::unordered_map<std::string, uint32_t> by_name_{{"", 0}};
};

}  // namespace torchrig::detail
