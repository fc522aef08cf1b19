#pragma once

namespace torchrig::detail {

/// Whether backward adds the gradient of a large float32 weight of mm, addmm or embedding straight
/// into its grad(). LibTorch first makes a tensor of the weight's size, and then adds that. Takes
/// effect for the forward passes of all threads from now on.
void use_direct_gradients(bool on);

}  // namespace torchrig::detail
