#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/range.h"
#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// A tensor of a base, as it is held.
struct BaseWeight {
  /// What its program computes in.
  at::ScalarType dtype() const;
  /// In that dtype.
  at::Tensor values() const;

  at::Tensor tensor;
  /// If it is stored in int8 or bfloat16, the dimension of its blocks. Else -1.
  int64_t quantized_along = -1;
  at::Tensor scales = {};
};

/// The operators that a change is for. An embedding and a linear layer may have one weight, and
/// adapters of their own.
enum class ChangeScope : uint8_t { Lookups, Others, All };

/// What a variant does to one tensor of its base. Each part may be undefined. With x for a layer's
/// input, the layer gives factors * (x * W^T + x * down^T * up) + its own bias + bias.
struct WeightChange {
  bool is_empty() const { return !value.defined() && !down.defined(); }
  /// The weight with which the layer gives that, but for `bias`.
  at::Tensor merged_with(const BaseWeight& base) const;
  /// DoRA's factors: these magnitudes over the lengths of the merged weight's outputs.
  at::Tensor factors_for(const at::Tensor& magnitudes, const BaseWeight& base) const;

  /// In place of W.
  at::Tensor value = {};
  /// [rank, inputs] and [rank, outputs].
  at::Tensor down = {};
  at::Tensor up = {};
  at::Tensor factors = {};
  at::Tensor bias = {};
  /// Whether W has a column for each output, as an embedding's and GPT-2's have.
  bool is_transposed = false;
};

/// The changes of the variants in one call. Each has a group of adjacent rows of the batch. Once it
/// is filled, any threads may use it.
class Changes : Immovable {
 public:
  struct Target {
    BaseWeight base;
    /// For lookups and for other operators, by group. Empty if no group has a change.
    std::array<std::vector<WeightChange>, 2> by_scope = {};
  };

  /// A tensor that stands for a target: that itself, its transpose, or either in another dtype.
  struct View {
    const std::vector<WeightChange>& changes(ChangeScope scope) const {
      return target->by_scope[static_cast<size_t>(scope)];
    }

    const Target* target;
    bool is_transposed;
  };

  /// `rows` is by group. `rows_are_proved` says that each changed layer is known to have the rows
  /// outermost in its input, where other sizes may be folded into them.
  explicit Changes(const std::vector<int64_t>& rows = {1}, bool rows_are_proved = false);

  void add(size_t group, const BaseWeight& base, ChangeScope scope, const WeightChange& change);

  size_t groups() const { return starts_.size() - 1; }
  bool needs_gradient() const { return needs_gradient_; }
  /// The group's part of the first dimension of a layer's input. Throws unless that has the rows.
  Range rows_in(const at::Tensor& input, size_t group) const;

  /// Throws for another view of a changed tensor, which would read the base's values.
  std::optional<View> find(const at::Tensor& tensor) const;
  /// From now on, that tensor stands for the same as the view.
  void remember(const at::Tensor& tensor, View view) const;

 private:
  struct Known {
    /// Being held, its address is not reused.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t offset;
    at::DimVector sizes;
    at::DimVector strides;
    View view;
  };

  std::vector<int64_t> starts_;
  bool rows_are_proved_;
  bool needs_gradient_ = false;
  std::unordered_map<const void*, Target> targets_;
  mutable std::mutex mutex_;
  mutable std::unordered_multimap<const void*, Known> known_;
};

}  // namespace torchrig::detail
