#pragma once

#include "torchrig/inference/token_plan.h"

namespace torchrig::detail {

/// Gives each node of one run its values packed or padded, as a plan says. A value that is needed
/// both ways is converted once. See Note [Real tokens].
class TokenForms {
 public:
  TokenForms(const TokenPlan& plan, RealTokens& tokens, std::vector<c10::IValue>& values)
      : plan_(plan), tokens_(tokens), values_(values), forms_(values.size()) {}

  void before(const Node& node, size_t place) {
    tokens_.use = plan_.uses[place];
    provide(node.operands, tokens_.use == TokenUse::Packed);
  }

  void after(const Node& node) {
    if (std::exchange(tokens_.use, TokenUse::Padded) == TokenUse::Packed) {
      for (const ValueId value : results_of(node)) forms_[value].is_packed = true;
    }
    for (const ValueId value : node.last_uses) forms_[value] = {};
  }

  void provide(const std::vector<Operand>& operands, bool packed) {
    for (const Operand& each : operands) {
      for_each_read(each, [&](const Operand& operand) {
        auto& [is_packed, other] = forms_[operand.value];
        if (!plan_.is_by_token[operand.value] || is_packed == packed) return;
        at::Tensor& present = values_[operand.value].toTensor();
        if (!other.defined()) other = packed ? tokens_.pack(present) : tokens_.unpack(present);
        std::swap(present, other);
        is_packed = packed;
      });
    }
  }

 private:
  struct Form {
    bool is_packed = false;
    at::Tensor other = {};
  };

  const TokenPlan& plan_;
  RealTokens& tokens_;
  std::vector<c10::IValue>& values_;
  std::vector<Form> forms_;
};

}  // namespace torchrig::detail
