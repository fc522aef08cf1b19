#pragma once

#include <array>
#include <string_view>

#include "torchrig/text/parts.h"

namespace torchrig::detail {

/// Finds the tokens that a text starts with.
class ByteTrie {
 public:
  /// An empty token is never found.
  void add(std::string_view token, int32_t value) {
    if (token.empty()) return;
    Node* node = &roots_[static_cast<unsigned char>(token[0])];
    for (const char byte : token.substr(1)) {
      if (node->branch == 0) node->branch = ++branches_;
      node = &nodes_[key(*node, byte)];
    }
    node->value = value;
  }

  /// Calls `visit(bytes, value)` for each, from the shortest.
  template <typename Visit>
  void for_each_start(std::string_view text, const Visit& visit) const {
    Node node = roots_[static_cast<unsigned char>(text[0])];
    for (size_t size = 1;; ++size) {
      if (node.value != kNoToken) visit(size, node.value);
      if (node.branch == 0 || size == text.size()) return;
      const auto next = nodes_.find(key(node, text[size]));
      if (next == nodes_.end()) return;
      node = next->second;
    }
  }

  /// Its bytes and its value. There are no bytes if there is none.
  std::pair<size_t, int32_t> longest_start(std::string_view text) const {
    std::pair<size_t, int32_t> longest{0, kNoToken};
    for_each_start(text, [&](size_t size, int32_t value) { longest = {size, value}; });
    return longest;
  }

 private:
  struct Node {
    /// 0 if no token goes on from here.
    uint32_t branch = 0;
    int32_t value = kNoToken;
  };

  static uint64_t key(const Node& node, char byte) {
    return (uint64_t{node.branch} << 8U) | static_cast<unsigned char>(byte);
  }

  std::array<Node, 256> roots_;
  ska::flat_hash_map<uint64_t, Node> nodes_;
  uint32_t branches_ = 0;
};

}  // namespace torchrig::detail
