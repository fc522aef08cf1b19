#pragma once

#include "tests/support/support.h"

/// Activation checkpointing as it is written by hand: backward runs the block again, and a pass.
struct Rerun : torch::autograd::Function<Rerun> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        nn::SequentialImpl* block) {
    context->save_for_backward({x});
    context->saved_data["block"] = reinterpret_cast<int64_t>(block);
    return block->forward(x);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode with_grad(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    reinterpret_cast<nn::SequentialImpl*>(context->saved_data["block"].toInt())
        ->forward(x)
        .backward(gradients[0]);
    return {x.grad(), {}};
  }
};
