#pragma once

#include "torchrig/core/share.h"
#include "torchrig/io/tensor_writer.h"

// Between fully sharded tensors and ordinary files. See Note [Shares].
namespace torchrig::detail {

/// Reads the rows that have the share's elements, and no others. `handle` is the share's tensor.
void read_into_share(const StoredTensor& stored, const at::Tensor& handle, Share& share);

/// From one fully sharded tensor to another. Throws unless they are cut alike.
void copy_share(const Share& from, const at::Tensor& from_handle, Share& to,
                const at::Tensor& to_handle);

/// Calls `write`, which gets the values of these tensors through its argument. If any is fully
/// sharded, all its ranks call this. The first writes, and the others gather what it asks for.
void write_with_shares(const NamedTensors& tensors,
                       const std::function<void(const ValuesOf&)>& write);

}  // namespace torchrig::detail
