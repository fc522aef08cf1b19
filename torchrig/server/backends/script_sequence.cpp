#include "torchrig/server/backends/script_sequence.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "torchrig/core/intercept.h"
#include "torchrig/server/backends/backend.h"

namespace torchrig::detail {
namespace {

using Memo = c10::IValue::HashIdentityIValueMap;

// The value and all that is in it.
std::vector<c10::IValue> parts_of(const c10::IValue& value) {
  std::vector<c10::IValue> parts;
  value.visit([&](const c10::IValue& part) {
    parts.push_back(part);
    return false;
  });
  return parts;
}

bool is_defined_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

const void* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

bool have_the_same_parts(const c10::IValue& a, const c10::IValue& b) {
  return std::ranges::equal(parts_of(a), parts_of(b),
                            [](const c10::IValue& x, const c10::IValue& y) {
                              if (x.tagKind() != y.tagKind()) return false;
                              if (x.isTensor()) return x.toTensor().is_same(y.toTensor());
                              return x.isList() || x.isTuple() || x.isGenericDict() ||
                                     x.isObject() || x.isSameIdentity(y) || x == y;
                            });
}

}  // namespace

ScriptSequence::ScriptSequence(const ModuleTree& tree, const Tensors& state) {
  for (const ModuleTree::Slot& slot : tree.slots) {
    if (slot.is_parameter) parameters_.insert(storage_of(slot.tensor));
  }
  const auto stays = [&](const c10::IValue& part) {
    return part.isObject() ||
           (is_defined_tensor(part) && parameters_.contains(storage_of(part.toTensor())));
  };
  std::unordered_set<const void*> seen;
  for (const ModuleTree::Node& node : tree.nodes) {
    const auto object = node.module.script()->_ivalue();
    if (!seen.insert(object.get()).second) continue;
    for (size_t i = 0; i < object->slots().size(); ++i) {
      if (object->getSlot(i).isModule()) continue;
      Slot& slot = slots_.emplace_back(object, i);
      slot.is_state = std::ranges::none_of(parts_of(slot.original), stays);
    }
  }
  std::vector<c10::IValue> saved;
  if (!state.empty()) {
    const NoInterception hidden;
    const char* const bytes = static_cast<const char*>(state[0].const_data_ptr());
    saved =
        torch::jit::pickle_load({bytes, bytes + state[0].numel()}).toTupleRef().elements().vec();
  }
  Memo own;
  Memo shared;
  std::unordered_map<const void*, at::Tensor> copies;
  for (size_t next = 0; const Slot& slot : slots_) {
    if (slot.is_state && !state.empty()) {
      slot.object->setSlot(slot.index, saved.at(next++));
      continue;
    }
    Memo& memo = slot.is_state ? own : shared;
    for (const c10::IValue& part : parts_of(slot.original)) {
      if (!part.isTensor() || memo.contains(part)) continue;
      at::Tensor tensor = part.toTensor();
      if (slot.is_state && tensor.defined()) {
        at::Tensor& copy = copies[storage_of(tensor)];
        if (!copy.defined()) copy = copy_of_storage(tensor);
        tensor = same_view_in(copy, tensor);
      }
      memo[part] = tensor;
    }
    slot.object->setSlot(slot.index, slot.original.deepcopy(memo));
  }
}

Tensors ScriptSequence::save() const {
  std::vector<c10::IValue> values;
  Memo kept;
  for (const Slot& slot : slots_) {
    const c10::IValue& value = slot.object->getSlot(slot.index);
    if (slot.is_state) {
      // A parameter that it has taken as a value may not have arrived, and only an operator waits.
      for (const c10::IValue& part : parts_of(value)) {
        if (part.isTensor() && !parameters_.contains(storage_of(part.toTensor())))
          kept[part] = part;
      }
      values.push_back(value.deepcopy(kept));
    } else if (!have_the_same_parts(value, slot.original)) {
      throw StatusError(Status::Unavailable, "The model changes its attribute ",
                        quote(slot.object->type()->getAttributeName(slot.index)),
                        ", which holds a parameter or an object, so no sequence can keep it. Keep "
                        "state in tensors, numbers and lists.");
    }
  }
  const std::vector<char> bytes =
      torch::jit::pickle_save(c10::ivalue::Tuple::create(std::move(values)));
  const at::Tensor state = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(state.data_ptr()));
  return {state};
}

}  // namespace torchrig::detail
