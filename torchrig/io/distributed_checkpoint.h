#pragma once

#include "torchrig/io/contents.h"

namespace torchrig::detail {

/// The file that describes a folder from torch.distributed.checkpoint.
constexpr const char* kDistributedMetadata = ".metadata";

/// Lists such a folder. A tensor's chunks are joined when it is read.
Contents read_distributed_checkpoint(const std::filesystem::path& folder);

}  // namespace torchrig::detail
