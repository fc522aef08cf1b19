#pragma once

#include <filesystem>

#include "torchrig/exported/draft.h"

// Programs whose weights are stored in int8 or bfloat16. docs/inference.md has the format.
namespace torchrig::detail {

struct QuantizationReport {
  int64_t weights = 0;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
};

/// Writes a file, or a folder for a folder, in which the weights of linear layers and embeddings
/// have that dtype.
QuantizationReport quantize_programs(const std::filesystem::path& from,
                                     const std::filesystem::path& to, at::ScalarType dtype);

/// By the digest of each quantized weight, the one that it had before. See Note [Digests].
std::map<uint64_t, uint64_t> read_original_digests(const Pt2Archive& archive);

/// Has the graph convert the weights that are stored so. Returns whether it has any.
bool read_quantized_weights(Draft& draft);

}  // namespace torchrig::detail
