#include "torchrig/module/tree.h"

#include <map>
#include <unordered_set>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/module/described_layer.h"

namespace torchrig::detail {
namespace {

std::string dotted(const std::string& prefix, const std::string& key) {
  return prefix.empty() ? key : prefix + '.' + key;
}

// Fills a ModuleTree, depth first, from native and TorchScript modules alike. It refuses a cycle.
class Walker {
 public:
  explicit Walker(ModuleTree& tree) : tree_(tree) {}

  void visit(ModuleTree::Node node) {
    const ModuleView module = node.module;
    if (!ancestors_.insert(module.identity()).second) {
      fail("The module ", quote(node.name), " is registered inside itself. Remove that cycle.");
    }
    const size_t index = tree_.nodes.size();
    tree_.nodes.push_back(std::move(node));
    if (const auto* script = module.script()) {
      visit_script(*script, index);
    } else {
      visit_native(*module.native(), index);
    }
    ancestors_.erase(module.identity());
  }

 private:
  void visit_native(const torch::nn::Module& module, size_t node) {
    for (const auto& item : module.named_parameters(false)) add(node, item.key(), *item, true);
    const auto* described = dynamic_cast<const DescribedLayer*>(&module);
    for (const auto& item : module.named_buffers(false)) {
      add(node, item.key(), *item, false,
          described == nullptr || !described->non_persistent.contains(item.key()));
    }
    for (const auto& item : module.named_children()) descend(node, item.key(), item.value());
  }

  void visit_script(const torch::jit::Module& module, size_t node) {
    for (const auto& item : module.named_parameters(false)) add(node, item.name, item.value, true);
    for (const auto& item : module.named_buffers(false)) add(node, item.name, item.value, false);
    for (const auto& item : module.named_children()) descend(node, item.name, item.value);
  }

  void add(size_t node, const std::string& key, const at::Tensor& tensor, bool is_parameter,
           bool is_persistent = true) {
    if (!tensor.defined()) return;
    tree_.slots.push_back({.tensor = tensor,
                           .key = key,
                           .name = dotted(tree_.nodes[node].name, key),
                           .node = node,
                           .is_parameter = is_parameter,
                           .is_persistent = is_persistent});
  }

  void descend(size_t parent, const std::string& key, const ModuleView& child) {
    tree_.nodes[parent].is_leaf = false;
    visit({.module = child,
           .key = key,
           .name = dotted(tree_.nodes[parent].name, key),
           .parent = parent,
           .depth = tree_.nodes[parent].depth + 1});
  }

  ModuleTree& tree_;
  std::unordered_set<const void*> ancestors_;
};

}  // namespace

ModuleTree::ModuleTree(const ModuleView& root) {
  Walker(*this).visit({.module = root, .key = "", .name = ""});
  std::vector<at::Tensor> tensors;
  tensors.reserve(slots.size());
  for (const Slot& slot : slots) tensors.push_back(slot.tensor);
  const std::vector<size_t> first = first_of_same(tensors);
  for (size_t i = 0; i < slots.size(); ++i) slots[i].first = first[i];
}

std::vector<const ModuleTree::Slot*> ModuleTree::handles() const {
  std::unordered_set<const void*> seen(slots.size());
  std::vector<const Slot*> result;
  for (const Slot& slot : slots) {
    if (seen.insert(slot.tensor.unsafeGetTensorImpl()).second) result.push_back(&slot);
  }
  return result;
}

std::vector<std::pair<std::string, at::Tensor>> ModuleTree::named_tensors() const {
  std::vector<std::pair<std::string, at::Tensor>> named;
  named.reserve(slots.size());
  for (const Slot& slot : slots) named.emplace_back(slot.name, slot.tensor);
  return named;
}

std::vector<bool> ModuleTree::chosen(Only only) const {
  std::vector<bool> trainable(slots.size());
  for (const Slot& slot : slots) {
    if (slot.is_parameter && slot.tensor.requires_grad()) trainable[slot.first] = true;
  }
  std::vector<bool> result;
  result.reserve(slots.size());
  for (const Slot& slot : slots) {
    result.push_back(only == Only::All ||
                     (only == Only::Trainable ? trainable[slot.first]
                                              : slot.is_parameter && !trainable[slot.first]));
  }
  return result;
}

std::vector<std::vector<const ModuleTree::Slot*>> ModuleTree::ties() const {
  std::map<size_t, std::vector<const Slot*>> by_first;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].first == i) continue;
    auto& tie = by_first[slots[i].first];
    if (tie.empty()) tie.push_back(&slots[slots[i].first]);
    tie.push_back(&slots[i]);
  }
  std::vector<std::vector<const Slot*>> all;
  all.reserve(by_first.size());
  for (auto& entry : by_first) all.push_back(std::move(entry.second));
  return all;
}

}  // namespace torchrig::detail
