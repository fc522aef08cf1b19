#pragma once

#include "torchrig/io/contents.h"

namespace torchrig::detail {

enum class Format : uint8_t { Safetensors, Zip, Pickle, Json };

/// Tells the format from the first bytes. Throws with a guess at what else the file is.
Format sniff(const InputFile& file);

/// Lists a file, an index of shards, or a model's folder.
Contents read_contents(const std::filesystem::path& path);

}  // namespace torchrig::detail
