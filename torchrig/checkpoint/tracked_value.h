#pragma once

#include <unordered_map>

#include "torchrig/checkpoint/run_tensors.h"
#include "torchrig/checkpoint/undo.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/json.h"

// Note [Bindings]
// A tracked tensor may share its memory with tensors that we know, and with others that we do not.
// Writing into it at a resume is right only if it shared with the same ones at the save. So a save
// notes each tensor's binding: whether it still had the memory that it started with, and which
// known tensor, its owner, was the first on that memory. A resume writes in place if both hold
// again. Otherwise the tensor becomes the same view of its owner, or gets memory of its own.
namespace torchrig::detail {

/// The first tensor on each storage, among a run's and then the tracked ones, as they are added.
class Owners {
 public:
  explicit Owners(const RunTensors& tensors);

  void add(const std::string& name, const at::Tensor& tensor);
  /// Empty if no known tensor is on its storage.
  std::string owner_of(const at::Tensor& tensor) const;
  /// Undefined for a name that is no owner's.
  at::Tensor named(const std::string& name) const;

 private:
  std::unordered_map<const void*, std::string> by_storage_;
  std::unordered_map<std::string, at::Tensor> by_name_;
};

/// One call of Checkpoints::track(). All of a run's are given the same Owners, in the same order.
class TrackedValue {
 public:
  TrackedValue(std::string name, CheckpointPart access, bool is_plain);

  /// Whether it is a variable that we read and assign, and not two functions of the program's.
  bool is_plain() const { return is_plain_; }
  c10::IValue get() const { return access_.get(); }

  /// Takes the present memory of its tensors as what they started with.
  void note_start();
  /// Whether restoring it may give that tensor its values.
  bool may_cover(const at::Tensor& tensor) const;

  /// Adds the tensors that have the memory they started with, and at a resume had it by `bindings`
  /// too. All values do this first, so that no alias which came later is their owner.
  void add_kept(const Json* bindings, Owners& owners) const;

  /// One for each tensor in `value`, which is from get(). See Note [Bindings].
  Json bindings(const c10::IValue& value, Owners& owners) const;

  /// For one that is not plain: what sets it to a copy of its present value.
  std::function<void()> way_back() const;
  /// Throws if a plain one cannot take `saved`. Changes nothing.
  void require_type_of(const c10::IValue& saved) const;
  /// `bindings` is null in a checkpoint that has none. A plain one adds its way back to `undo`, if
  /// that is given.
  void restore(const c10::IValue& saved, const Json& bindings, Owners& owners, Undo* undo) const;

 private:
  struct Start {
    TensorIdentity handle;
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    std::string geometry;
  };
  std::string name_of_tensor(size_t index) const;
  std::string_view origin_of(const at::Tensor& tensor, size_t index) const;
  at::Tensor bind(const at::Tensor& saved, const Json& binding, const at::Tensor& present,
                  size_t index, const Owners& owners, Undo* undo) const;

  std::string name_;
  CheckpointPart access_;
  bool is_plain_;
  std::vector<Start> starts_;
};

}  // namespace torchrig::detail
