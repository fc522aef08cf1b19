#pragma once

#include "torchrig/parallel/sync_batch_norm.h"

namespace torchrig::detail {

/// sync_batch_norm() on an accelerator. Statistics stay there, so the host never waits.
at::Tensor device_batch_norm(Team& team, const BatchNormArguments& arguments);

void shadow_device_batch_norm(Team& team, const Announcement& announcement);

}  // namespace torchrig::detail
