#include "torchrig/io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>
#include <vector>

#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

std::string hex_digits(uint64_t hash) {
  return concat(std::hex, std::setw(16), std::setfill('0'), hash);
}

}  // namespace

std::string checksum(std::span<const std::byte> bytes) {
  return hex_digits(XXH3_64bits(bytes.data(), bytes.size()));
}

std::string checksum(const InputFile& file, uint64_t offset, uint64_t size) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  std::vector<std::byte> buffer(std::min<uint64_t>(size, 256 << 10));
  for (uint64_t at = 0; at < size; at += buffer.size()) {
    const auto piece = std::span(buffer).first(std::min<uint64_t>(buffer.size(), size - at));
    file.read(offset + at, piece);
    XXH3_64bits_update(&state, piece.data(), piece.size());
  }
  return hex_digits(XXH3_64bits_digest(&state));
}

uint32_t crc32(std::string_view bytes, uint32_t polynomial) {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t& entry = table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) entry = (entry >> 1U) ^ ((entry & 1U) * polynomial);
  }
  uint32_t crc = ~0U;
  for (const char byte : bytes)
    crc = (crc >> 8U) ^ table[(crc ^ static_cast<unsigned char>(byte)) & 255U];
  return ~crc;
}

}  // namespace torchrig::detail
