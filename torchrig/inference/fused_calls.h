#pragma once

#include <span>

#include <ATen/core/ivalue.h>

// The bodies of the fused operators, whose schemas are in fused_operators.cpp. Each checks all that
// its kernel relies on. See Note [Fused operators].
namespace torchrig::detail {

using Arguments = std::span<const c10::IValue>;

c10::IValue fused_linear(Arguments arguments);
c10::IValue joined_linear(Arguments arguments);
c10::IValue fused_convolution(Arguments arguments);
c10::IValue fused_batch_norm(Arguments arguments);
c10::IValue fused_norm(Arguments arguments);
c10::IValue fused_attention(Arguments arguments);
c10::IValue fused_max_pool(Arguments arguments);
c10::IValue fused_mean_pool(Arguments arguments);
c10::IValue fused_chain(Arguments arguments);
c10::IValue trained_chain(Arguments arguments);

}  // namespace torchrig::detail
