#include "torchrig/server/backends/script_writes.h"

#include <unordered_set>

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "torchrig/module/tree.h"

namespace torchrig::detail {
namespace {

namespace jit = torch::jit;

bool is_container(const c10::TypePtr& type) {
  using enum c10::TypeKind;
  constexpr std::array kKinds{ListType, DictType, ClassType, InterfaceType, AnyType};
  return std::ranges::count(kKinds, type->kind()) > 0 ||
         std::ranges::any_of(type->containedTypes(), &is_container);
}

// A list that an operator has made anew, with no container in it.
bool is_flat_copy(const jit::Value& value) {
  const c10::FunctionSchema* schema = value.node()->maybeSchema();
  return schema != nullptr && schema->returns().size() == 1 &&
         schema->returns()[0].alias_info() == nullptr && value.node()->kind().is_aten() &&
         value.type()->kind() == c10::TypeKind::ListType &&
         !is_container(value.type()->containedType(0));
}

// Follows the containers that may be the module's own through its code.
class ScriptWrites {
 public:
  explicit ScriptWrites(const ModuleTree& tree) : tree_(tree) {}

  // Any of the graph's inputs may be the module's, or else only the first.
  bool finds_one_in(jit::Graph& original, bool only_first) {
    if (!seen_.insert(&original).second) return false;
    jit::Graph& graph = *graphs_.emplace_back(original.copy());
    jit::Inline(graph);
    for (const jit::Value* input : graph.inputs().slice(0, only_first ? 1 : graph.inputs().size()))
      mark(input);
    // A loop can bring a later value to an earlier node.
    for (size_t known = 0; std::exchange(known, own_.size()) != own_.size();) {
      if (finds_one_in(*graph.block())) return true;
    }
    return false;
  }

 private:
  void mark(const jit::Value* value) {
    if (is_container(value->type()) && !is_flat_copy(*value)) own_.insert(value);
  }

  bool has_own(at::ArrayRef<jit::Value*> values) const {
    return std::ranges::any_of(values,
                               [&](const jit::Value* value) { return own_.contains(value); });
  }

  bool finds_one_in(jit::Block& block) {
    for (jit::Node* node : block.nodes()) {
      bool takes_own = has_own(node->inputs());
      if (takes_own && writes(*node)) return true;
      for (jit::Block* inner : node->blocks()) {
        if (finds_one_in(*inner)) return true;
        takes_own = takes_own || has_own(inner->outputs());
      }
      if (!takes_own) continue;
      for (const jit::Value* output : node->outputs()) mark(output);
      for (jit::Block* inner : node->blocks()) {
        for (const jit::Value* input : inner->inputs()) mark(input);
      }
    }
    return false;
  }

  // To put one of the module's containers into another counts too, as it is lost sight of there.
  bool writes(jit::Node& node) {
    if (node.kind() == c10::prim::SetAttr) return true;
    if (node.hasAttribute(c10::attr::Subgraph))
      return finds_one_in(*node.g(c10::attr::Subgraph), false);
    if (node.kind() == c10::prim::CallMethod) return any_method_writes(node.s(c10::attr::name));
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr || !schema->is_mutable() || !is_container(node.input(0)->type()))
      return false;
    return own_.contains(node.input(0)) ||
           std::ranges::any_of(node.input(0)->type()->containedTypes(), &is_container);
  }

  // A call through an interface is not inlined, and may reach any submodule.
  bool any_method_writes(const std::string& name) {
    return std::ranges::any_of(tree_.nodes, [&](const ModuleTree::Node& node) {
      const auto method = node.module.script()->find_method(name);
      return method && finds_one_in(*method->graph(), false);
    });
  }

  const ModuleTree& tree_;
  std::vector<std::shared_ptr<jit::Graph>> graphs_;
  std::unordered_set<const jit::Graph*> seen_;
  std::unordered_set<const jit::Value*> own_;
};

}  // namespace

bool changes_attributes(const ModuleView& module, const std::string& method) {
  const auto found =
      module.script() != nullptr ? module.script()->find_method(method) : std::nullopt;
  if (!found) return false;
  const ModuleTree tree(module);
  return ScriptWrites(tree).finds_one_in(*found->graph(), true);
}

}  // namespace torchrig::detail
