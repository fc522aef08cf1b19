// A word is cut into the pieces whose scores have the highest sum.

#include <charconv>
#include <cmath>
#include <limits>

#include "torchrig/text/byte_fallback.h"
#include "torchrig/text/byte_trie.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

// The package reads a number as its digits divided by a power of ten, which may be one bit off.
// That bit decides between two orders of the same pieces, as in "aaa".
double score_as_in_package(double score) {
  if (std::abs(score) < 1e-3 || std::abs(score) > 1e15) return score;
  std::array<char, 32> text{};
  const char* const end =
      std::to_chars(text.begin(), text.end(), std::abs(score), std::chars_format::fixed).ptr;
  uint64_t digits = 0;
  double power = 1;
  bool is_fraction = false;
  for (const char digit : std::string_view(text.data(), end)) {
    if (digit != '.') digits = (10 * digits) + (digit - '0');
    if (is_fraction) power *= 10;
    is_fraction = is_fraction || digit == '.';
  }
  return std::copysign(static_cast<double>(digits) / power, score);
}

class Unigram {
 public:
  Unigram(const Json& model, const Vocabulary& vocabulary, std::vector<double> scores)
      : vocabulary_(vocabulary), bytes_(model, vocabulary), scores_(std::move(scores)) {
    constexpr double kPenalty = 10;
    if (const Json id = model.value("unk_id", Json()); !id.is_null()) unknown_ = read_token_id(id);
    if (scores_.empty() || unknown_ >= std::ssize(scores_))
      fail("its vocabulary is empty, or lacks its unk_id. Get a fresh copy of it.");
    unknown_score_ = std::ranges::min(scores_) - kPenalty;
    for (const auto& [token, id] : vocabulary.ids()) pieces_.add(token, id);
  }

  void operator()(std::string_view word, TokenIds& ids) const {
    const std::vector<Path> best = best_paths(word);
    const auto before = std::ssize(ids);
    for (size_t end = word.size(); end > 0;) {
      size_t start = best[end].start;
      if (best[end].id != unknown_) {
        ids.push_back(best[end].id);
      } else {
        while (start > 0 && best[start].id == unknown_) start = best[start].start;
        const auto own = std::ssize(ids);
        add_unknown(word.substr(start, end - start), ids);
        std::reverse(ids.begin() + own, ids.end());
      }
      end = start;
    }
    std::reverse(ids.begin() + before, ids.end());
  }

 private:
  // The best way to a place in the word, by its last piece.
  struct Path {
    double score = 0;
    size_t start = SIZE_MAX;
    int32_t id = kNoToken;
  };

  std::vector<Path> best_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (size_t start = 0; start < word.size(); start += character_bytes(word[start])) {
      const auto offer = [&](size_t size, int32_t id, double score) {
        Path& path = best[start + size];
        score += best[start].score;
        if (path.start == SIZE_MAX || score > path.score) path = {score, start, id};
      };
      const size_t character = character_bytes(word[start]);
      bool is_known = false;
      pieces_.for_each_start(word.substr(start), [&](size_t size, int32_t id) {
        offer(size, id, scores_[id]);
        is_known = is_known || size == character;
      });
      if (!is_known) offer(character, unknown_, unknown_score_);
    }
    return best;
  }

  void add_unknown(std::string_view text, TokenIds& ids) const {
    if (const int32_t id = vocabulary_.id_of(text); id != kNoToken) return ids.push_back(id);
    if (bytes_.spell(text, ids)) return;
    if (unknown_ == kNoToken)
      fail("The tokenizer has no token for ", quote(text),
           ", and no unk_id. Take it out of the text.");
    ids.push_back(unknown_);
  }

  const Vocabulary& vocabulary_;
  ByteFallback bytes_;
  std::vector<double> scores_;
  int32_t unknown_ = kNoToken;
  double unknown_score_ = 0;
  ByteTrie pieces_;
};

}  // namespace

Speller read_unigram(const Json& model, Vocabulary& vocabulary) {
  std::vector<double> scores;
  for (const Json& piece : model.at("vocab")) {
    vocabulary.add(piece.at(0), vocabulary.count());
    scores.push_back(score_as_in_package(piece.at(1)));
  }
  return Unigram(model, vocabulary, std::move(scores));
}

}  // namespace torchrig::detail
