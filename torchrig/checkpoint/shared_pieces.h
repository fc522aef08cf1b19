#pragma once

#include "torchrig/checkpoint/snapshot.h"

// Note [Shared pieces]
// To store unchanged tensors once, a set is cut into safetensors files under an index, which also
// has a digest of each tensor. A piece in which no tensor has changed is a hard link to the
// previous checkpoint's. So each checkpoint is a whole folder that can be copied or deleted by
// itself, and the file system counts the references. A piece is never linked for only some of its
// tensors, since other readers of the index would take the stale ones too.
namespace torchrig::detail {

std::string index_name(const std::string& stem);

/// Whether it is large enough to make up for more files.
bool is_worth_sharing(const TensorSet& set);

FileRecords write_shared_pieces(const TensorSet& set, const std::string& stem,
                                const std::filesystem::path& folder,
                                const std::filesystem::path& previous);

}  // namespace torchrig::detail
