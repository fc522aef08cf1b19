#pragma once

#include <deque>
#include <unordered_set>

#include "torchrig/core/scope.h"
#include "torchrig/module/tree.h"
#include "torchrig/server/scheduling/tensors.h"

namespace torchrig::detail {

/// While it lives, a TorchScript module has one sequence's values in its attributes. TorchScript
/// does not state what it changes, so the state is all that could: each attribute that holds no
/// parameter and no object. It travels as LibTorch's pickle, which keeps views and ties.
class ScriptSequence : Immovable {
 public:
  /// `state` is from save(), or empty for the values in the file.
  [[nodiscard]] ScriptSequence(const ModuleTree& tree, const Tensors& state);

  /// Throws a StatusError if the call has changed one of the other attributes.
  Tensors save() const;

 private:
  struct Slot {
    Slot(c10::intrusive_ptr<c10::ivalue::Object> owner, size_t place)
        : object(std::move(owner)), index(place), original(object->getSlot(index)) {}
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot() { object->setSlot(index, original); }

    c10::intrusive_ptr<c10::ivalue::Object> object;
    size_t index;
    c10::IValue original;
    bool is_state = false;
  };

  std::unordered_set<const void*> parameters_;
  std::deque<Slot> slots_;
};

}  // namespace torchrig::detail
