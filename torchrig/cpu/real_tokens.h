#pragma once

// Note [Real tokens]
// A batch of texts is padded to [batch, length], but most of a transformer works on one token at a
// time. While a scope says how long each text is, a compiled program keeps the values of such
// nodes packed, as [tokens, 1, width], and pads them again with zeros for any other node. Attention
// stops at each text's end. This is right for a model whose results do not depend on its padding,
// which whoever opens the scope must know. TokenPlan chooses the nodes.

#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// What the node that is running does with padding.
enum class TokenUse : uint8_t { Padded, Packed, Attends };

/// Lasts for one call, on its thread.
class RealTokens : Immovable {
 public:
  /// One for each row. With none, the scope does nothing.
  [[nodiscard]] explicit RealTokens(std::span<const int64_t> lengths);
  ~RealTokens();

  /// Null outside a scope.
  static RealTokens* current();
  /// Null too unless the running node has that use.
  static const RealTokens* current_for(TokenUse wanted);

  /// For each row and for their end, how many tokens come before.
  const std::vector<int64_t>& starts() const { return starts_; }

  /// Whether that has a row for each text, as long as the longest.
  bool fits(const at::Tensor& padded) const;
  at::Tensor pack(const at::Tensor& padded) const;
  at::Tensor unpack(const at::Tensor& packed) const;

  TokenUse use = TokenUse::Padded;

 private:
  template <typename Visit>
  void for_each_row(int64_t width, const Visit& visit) const;

  std::vector<int64_t> starts_{0};
  int64_t longest_ = 0;
  RealTokens* outer_;
};

}  // namespace torchrig::detail
