#pragma once

#include <vector>

#include "torchrig/variants/changes.h"

namespace torchrig::detail {

/// One call of a linear layer, with what each group of rows changes in it. The caller makes the
/// base's product, once for all rows, and this adds the rest.
class AdaptedLayer {
 public:
  /// `is_transposed` says that the operator takes a column of `weight` for each output. `bias` may
  /// be undefined.
  AdaptedLayer(const Changes& changes, const at::Tensor& weight, bool is_transposed,
               const at::Tensor& bias);

  bool is_changed() const { return !groups_.empty(); }
  /// Whether any group lacks a weight of its own, and whether that product is to have the bias.
  bool needs_product() const { return needs_product_; }
  bool needs_bias() const { return !adds_bias_; }

  /// It may write to `product`. Narrower heads are filled up with minus infinity.
  at::Tensor finish(const at::Tensor& input, const at::Tensor& product) const;

 private:
  struct Group {
    /// With a row for each output, if it is not the base's.
    at::Tensor weight = {};
    const WeightChange* low_rank = nullptr;
    at::Tensor bias = {};
  };

  void choose_biases(const at::Tensor& bias, const std::optional<Changes::View>& view);
  bool finish_in_place(const at::Tensor& input, const at::Tensor& product) const;

  const Changes& changes_;
  std::vector<Group> groups_;
  bool needs_product_ = false;
  bool adds_bias_ = false;
};

/// The group's part of a layer's input, or of a result that has the same first dimension.
at::Tensor rows_of_group(const Changes& changes, const at::Tensor& tensor, size_t group);
/// A layer's result for some rows, given that of the base and `x * down^T`.
at::Tensor with_low_rank(const WeightChange& change, const at::Tensor& result,
                         const at::Tensor& middle);

}  // namespace torchrig::detail
