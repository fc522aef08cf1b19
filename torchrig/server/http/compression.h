#pragma once

#include <string>

namespace torchrig::detail {

/// A body in gzip's format or zlib's. Throws a StatusError if it is damaged, or holds more bytes.
std::string decompress(const std::string& body, size_t most_bytes);

}  // namespace torchrig::detail
