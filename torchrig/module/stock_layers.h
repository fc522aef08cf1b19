#pragma once

#include "torchrig/module/tree.h"

// What torchrig knows about the insides of LibTorch's own layers.
namespace torchrig::detail {

/// The member through which a stock layer uses its parameter `key`, or null.
at::Tensor* stock_member(const ModuleView& module, const std::string& key);

/// Whether the slot's layer computes with another tensor than the one that is registered.
bool is_orphan(const ModuleTree& tree, const ModuleTree::Slot& slot);

/// Whether the module is an embedding that was asked for sparse gradients.
bool has_sparse_gradient(const ModuleView& module);

/// Whether the module is a BatchNorm of any dimension, native, scripted or exported.
bool is_batch_norm(const ModuleView& module);

/// Has an RNN gather its weights into the one block that cuDNN wants. Others are left alone.
/// It waits while any weight is unset.
void flatten_rnn_weights(const ModuleTree& tree);

}  // namespace torchrig::detail
