#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)

namespace torchrig {

/// Which text of a pair loses tokens.
enum class Truncation : uint8_t { LongestFirst, OnlyFirst, OnlySecond };

struct EncodeOptions {
  bool add_special_tokens = true;
  /// Cuts what is longer, the special tokens counted. Without it, nothing is cut.
  std::optional<int64_t> max_length = {};
  Truncation truncation = Truncation::LongestFirst;
  bool truncate_left = false;
  /// For a batch. By default, the file's padding token, or else 0.
  std::optional<int64_t> pad_id = {};
  bool pad_left = false;
};

struct Encoding {
  std::vector<int64_t> ids;
  std::vector<int64_t> type_ids;
};

/// Each is int64, with a row for each text, padded to the longest.
struct TokenBatch {
  at::Tensor input_ids;
  at::Tensor attention_mask;
  at::Tensor token_type_ids;
};

class Tokenizer;

namespace detail {
/// One text or a pair, with the type ids of either.
Encoding encode_texts(const Tokenizer& tokenizer, std::string_view first,
                      std::optional<std::string_view> second, const EncodeOptions& options);
}  // namespace detail

/// Turns text into the ids that the `tokenizers` package gives, and back. It never changes, so any
/// threads may use it, and its copies share one vocabulary. Text that is not UTF-8 is an Error.
class Tokenizer {
 public:
  /// A tokenizer.json, or a folder that has one.
  explicit Tokenizer(const std::filesystem::path& path);

  std::vector<int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// A whole text file, in UTF-8, UTF-16 or UTF-32, with "\n" for each kind of line end.
  std::vector<int64_t> encode_file(const std::filesystem::path& path,
                                   const EncodeOptions& options = {}) const;
  Encoding encode_pair(std::string_view first, std::string_view second,
                       const EncodeOptions& options = {}) const;
  TokenBatch encode_batch(const std::vector<std::string>& texts,
                          const EncodeOptions& options = {}) const;
  TokenBatch encode_pairs(const std::vector<std::pair<std::string, std::string>>& pairs,
                          const EncodeOptions& options = {}) const;

  /// Ids that have no token are left out. Bytes that make no character become U+FFFD.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens = true) const;

  std::optional<int64_t> id_of(std::string_view token) const;
  std::optional<std::string> token_of(int64_t id) const;
  /// One more than the highest id.
  int64_t size() const;

 private:
  friend Encoding detail::encode_texts(const Tokenizer& tokenizer, std::string_view first,
                                       std::optional<std::string_view> second,
                                       const EncodeOptions& options);

  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace torchrig

#pragma GCC visibility pop
