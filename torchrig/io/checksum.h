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

/// The CRC-32 of zip, or with kCastagnoli that of TFRecord.
constexpr uint32_t kZipPolynomial = 0xedb88320;
constexpr uint32_t kCastagnoli = 0x82f63b78;
uint32_t crc32(std::string_view bytes, uint32_t polynomial);

}  // namespace torchrig::detail
