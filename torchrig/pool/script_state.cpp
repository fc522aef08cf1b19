#include "torchrig/pool/script_state.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

using ScriptNodes = std::vector<const torch::jit::Node*>;

void add_script_nodes(const torch::jit::Block& block, ScriptNodes& all) {
  for (const torch::jit::Node* node : block.nodes()) {
    all.push_back(node);
    for (const torch::jit::Block* inner : node->blocks()) add_script_nodes(*inner, all);
  }
}

std::vector<c10::IValue> script_attributes(const ModuleTree& tree) {
  std::vector<c10::IValue> all;
  for (const auto& node : tree.nodes) {
    if (const torch::jit::Module* script = node.module.script()) {
      for (const c10::IValue& value : script->attributes(false)) {
        if (!value.isModule()) all.push_back(value);
      }
    }
  }
  return all;
}

// Calls `visit` with the value, and with all that is in it. Objects may refer to each other.
void visit_all(const c10::IValue& value, const std::function<void(const c10::IValue&)>& visit,
               int depth = 0) {
  constexpr int kDeepest = 8;
  visit(value);
  if (depth == kDeepest) return;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) visit_all(entry.value(), visit, depth + 1);
  } else if (value.isObject()) {
    for (const c10::IValue& slot : value.toObjectRef().slots()) visit_all(slot, visit, depth + 1);
  } else if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
      visit_all(item, visit, depth + 1);
  }
}

// Of the methods of its modules and their objects, but for those that only make and save them.
ScriptNodes script_nodes(const ModuleTree& tree) {
  std::vector<const c10::ClassType*> types;
  for (const auto& node : tree.nodes) {
    if (const torch::jit::Module* script = node.module.script())
      types.push_back(script->type().get());
  }
  for (const c10::IValue& attribute : script_attributes(tree)) {
    visit_all(attribute, [&](const c10::IValue& value) {
      if (value.isObject()) types.push_back(value.toObjectRef().type().get());
    });
  }
  ScriptNodes all;
  std::unordered_set<const void*> seen;
  for (const c10::ClassType* type : types) {
    if (!seen.insert(type).second) continue;
    for (torch::jit::Function* method : type->methods()) {
      if (!method->name().ends_with("state__") && method->name() != "__init__" &&
          method->isGraphFunction())
        add_script_nodes(*torch::jit::toGraphFunction(*method).graph()->block(), all);
    }
  }
  return all;
}

// The values of its attributes, and the constants in its code.
std::vector<c10::IValue> script_values(const ModuleTree& tree) {
  std::vector<c10::IValue> values = script_attributes(tree);
  for (const torch::jit::Node* node : script_nodes(tree)) {
    if (node->kind() == c10::prim::Constant &&
        node->output()->type()->kind() != c10::TypeKind::FunctionType)
      values.push_back(torch::jit::toIValue(node->output()).value_or(c10::IValue()));
  }
  return values;
}

}  // namespace

void require_registered_weights(const ModuleTree& tree, const std::string& name) {
  if (tree.nodes[0].module.script() == nullptr) return;
  std::unordered_set<const void*> seen;
  int64_t registered = 0;
  for (const auto* slot : tree.handles()) {
    seen.insert(slot->tensor.unsafeGetTensorImpl());
    registered += slot->tensor.numel();
  }
  int64_t others = 0;
  bool is_packed = false;
  for (const c10::IValue& value : script_values(tree)) {
    visit_all(value, [&](const c10::IValue& leaf) {
      is_packed =
          is_packed ||
          (leaf.isObject() && leaf.type()->str().find("classes.quantized") != std::string::npos) ||
          (leaf.isObject() && leaf.type()->str().find("CellParams") != std::string::npos);
      if (leaf.isTensor() && leaf.toTensor().defined() &&
          seen.insert(leaf.unsafeToTensorImpl()).second)
        others += leaf.toTensor().numel();
    });
  }
  // Traced code has a few small constants, or a mask.
  constexpr int64_t kFewValues = 16;
  if (is_packed || others > std::max(registered, kFewValues)) {
    fail(quote(name),
         is_packed ? " has packed weights, as after quantizing"
                   : " has most of its weights as constants, as after freezing",
         ". A pool can neither count nor evict those. Save the model without that step, or call it "
         "outside the pool.");
  }
}

std::vector<at::Tensor> persistent_tensors(const ModuleTree& tree) {
  std::vector<at::Tensor> all;
  for (const auto* slot : tree.handles()) all.push_back(slot->tensor);
  for (const c10::IValue& value : script_values(tree)) {
    visit_all(value, [&](const c10::IValue& leaf) {
      if (leaf.isTensor() && leaf.toTensor().defined()) all.push_back(leaf.toTensor());
    });
  }
  return all;
}

}  // namespace torchrig::detail
