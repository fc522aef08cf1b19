#pragma once

#include <ATen/core/Tensor.h>

// The weights whose random fill SkipInit has dropped, until something gives them values. Any thread
// may call these.
namespace torchrig::detail {

void mark_unset(const at::Tensor& weight);
/// For those TensorImpls that still have a mark, forgets the writes so far.
void renew_unset_marks(const std::vector<const void*>& weights);
void drop_unset_mark(const void* weight);
/// Whether it was marked, and has not been written to since.
bool is_unset(const at::Tensor& weight);
/// The same, and takes the mark off.
bool take_unset_mark(const at::Tensor& weight);

}  // namespace torchrig::detail
