#include "torchrig/sharding/blocks.h"

#include "torchrig/core/text.h"
#include "torchrig/module/key_matching.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kSmallShareOfBlock = 64;

class BlockCutter {
 public:
  BlockCutter(const ModuleTree& tree, const std::vector<const ModuleTree::Slot*>& weights,
              const FullyShardOptions& options)
      : weights_(weights), limit_(options.block_bytes), nodes_(tree.nodes.size()) {
    for (size_t i = 0; i < weights.size(); ++i) {
      nodes_[weights[i]->node].own.push_back(i);
      nodes_[weights[i]->node].bytes += bytes_of_weight(i);
    }
    for (size_t n = 1; n < nodes_.size(); ++n) {
      nodes_[tree.nodes[n].parent].children.push_back(n);
      nodes_[n].is_named = nodes_[n].has_named = is_listed(options.blocks, tree.nodes[n].name);
    }
    for (size_t n = nodes_.size(); n-- > 1;) {
      nodes_[tree.nodes[n].parent].bytes += nodes_[n].bytes;
      nodes_[tree.nodes[n].parent].has_named |= nodes_[n].has_named;
    }
  }

  std::vector<std::vector<size_t>> cut() && {
    cut(nodes_[0]);
    return std::move(blocks_);
  }

 private:
  struct Node {
    std::vector<size_t> own;
    std::vector<size_t> children;
    int64_t bytes = 0;
    bool is_named = false;
    bool has_named = false;
  };
  struct OpenBlock {
    std::vector<size_t> weights;
    int64_t bytes = 0;
  };

  int64_t bytes_of_weight(size_t index) const {
    return static_cast<int64_t>(weights_[index]->tensor.nbytes());
  }
  bool is_small(int64_t bytes) const { return bytes < limit_ / kSmallShareOfBlock; }

  void close(OpenBlock& block) {
    if (!block.weights.empty()) blocks_.push_back(std::exchange(block, {}).weights);
  }

  void add_weight(size_t index, OpenBlock& block) const {
    block.weights.push_back(index);
    block.bytes += bytes_of_weight(index);
  }

  void add_all(const Node& node, OpenBlock& block) const {
    for (const size_t index : node.own) add_weight(index, block);
    for (const size_t child : node.children) add_all(nodes_[child], block);
  }

  void cut(const Node& node) {
    OpenBlock large;
    OpenBlock small;
    if (node.is_named || (node.bytes <= limit_ && !node.has_named)) {
      add_all(node, large);
      return close(large);
    }
    for (const size_t index : node.own) {
      // A bias stays with its matrix.
      if (weights_[index]->tensor.dim() > 1 && large.bytes + bytes_of_weight(index) > limit_)
        close(large);
      add_weight(index, large);
    }
    for (const size_t index : node.children) {
      const Node& child = nodes_[index];
      if (child.has_named || child.bytes > limit_) {
        close(large);
        cut(child);
        continue;
      }
      OpenBlock& open = is_small(child.bytes) ? small : large;
      if (child.bytes > 0 && open.bytes + child.bytes > limit_) close(open);
      add_all(child, open);
    }
    close(large);
    close(small);
  }

  const std::vector<const ModuleTree::Slot*>& weights_;
  int64_t limit_;
  std::vector<Node> nodes_;
  std::vector<std::vector<size_t>> blocks_;
};

}  // namespace

std::vector<std::vector<size_t>> cut_into_blocks(
    const ModuleTree& tree, const std::vector<const ModuleTree::Slot*>& weights,
    const FullyShardOptions& options) {
  for (const std::string& pattern : options.blocks) {
    if (std::ranges::none_of(tree.nodes,
                             [&](const auto& node) { return is_listed({pattern}, node.name); })) {
      fail("FullyShardOptions::blocks has ", quote(pattern),
           ", but no submodule has that name. Give names as in \"transformer.h.*\".");
    }
  }
  return BlockCutter(tree, weights, options).cut();
}

}  // namespace torchrig::detail
