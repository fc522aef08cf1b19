#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace torchrig::detail {

class InputFile;

/// XXH3's 64-bit hash as 16 hex digits, as `xxhsum -H3` prints it.
std::string checksum(std::span<const std::byte> bytes);
std::string checksum(const InputFile& file, uint64_t offset, uint64_t size);

}  // namespace torchrig::detail
