#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

// Note [Work at exit]
// An exception can leave Gloo's collectives running, and nothing can cancel them. When one ends,
// its thread uses statics of LibTorch's, so it crashes if the exit has destroyed those. So if any
// is still running once the program's own statics have gone, the process ends there, with its
// status.
namespace torchrig::detail {

void note_running(const c10::intrusive_ptr<c10d::Work>& work);
void note_ended(const c10::intrusive_ptr<c10d::Work>& work);

}  // namespace torchrig::detail
