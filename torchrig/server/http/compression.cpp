#include "torchrig/server/http/compression.h"

#include <zlib.h>

#include "torchrig/core/scope.h"
#include "torchrig/server/scheduling/status.h"

namespace torchrig::detail {

std::string decompress(const std::string& body, size_t most_bytes) {
  constexpr int kEitherHeader = MAX_WBITS + 32;
  z_stream stream{};
  if (inflateInit2(&stream, kEitherHeader) != Z_OK) throw std::bad_alloc();
  const AtExit end([&] { inflateEnd(&stream); });
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(body.data()));
  stream.avail_in = body.size();
  std::string plain;
  std::string piece(64 << 10, '\0');
  for (int result = Z_OK; result != Z_STREAM_END || stream.avail_in > 0;) {
    // A gzip file may have several members.
    if (result == Z_STREAM_END) inflateReset(&stream);
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = piece.size();
    result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END)
      bad_request("The body is cut short, or not compressed as its Content-Encoding says.");
    plain.append(piece, 0, piece.size() - stream.avail_out);
    if (plain.size() > most_bytes)
      throw StatusError(Status::TooLarge, "The body, decompressed, is past the limit of ",
                        format_bytes(static_cast<int64_t>(most_bytes)), '.');
  }
  return plain;
}

}  // namespace torchrig::detail
