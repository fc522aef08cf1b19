// Byte-pair encoding: a word starts as its characters, and the pair of the lowest rank is merged,
// the leftmost first, until none is left. A heap keeps a long word's time at n log n.

#include <queue>
#include <span>

#include "torchrig/text/byte_fallback.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

class BytePairs {
 public:
  BytePairs(const Json& model, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        bytes_(model, vocabulary),
        prefix_(value_or<std::string>(model, "continuing_subword_prefix", "")),
        suffix_(value_or<std::string>(model, "end_of_word_suffix", "")),
        fuses_unknown_(value_or(model, "fuse_unk", false)),
        prefers_whole_words_(value_or(model, "ignore_merges", false)) {
    if (value_or(model, "dropout", 0.0) != 0)
      fail("its model has a dropout, which makes the ids random. Set \"dropout\" to null.");
    if (const Json token = model.value("unk_token", Json()); !token.is_null()) unknown_ = token;
    uint32_t rank = 0;
    for (const Json& merge : model.at("merges").get_ref<const Json::array_t&>()) {
      if (!merge.is_string()) {
        add_merge(merge.at(0), merge.at(1), rank++);
      } else if (const std::string line = merge; !line.starts_with("#version")) {
        const size_t space = line.find(' ');
        add_merge(line.substr(0, space), line.substr(space + 1), rank++);
      }
    }
  }

  void operator()(std::string_view word, TokenIds& ids) const {
    if (const int32_t id = prefers_whole_words_ ? vocabulary_.id_of(word) : kNoToken;
        id != kNoToken)
      return ids.push_back(id);
    const auto before = std::ssize(ids);
    add_characters(word, ids);
    merge(std::span(ids).subspan(before));
    ids.erase(std::remove(ids.begin() + before, ids.end(), kNoToken), ids.end());
  }

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  static uint64_t key(int64_t left, int64_t right) {
    return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
  }

  int32_t known_id(const std::string& token) const {
    const int32_t id = vocabulary_.id_of(token);
    if (id == kNoToken)
      fail("The tokenizer needs the token ", quote(token),
           ", which is not in its vocabulary. Get a fresh copy of its file.");
    return id;
  }

  void add_merge(const std::string& left, const std::string& right, uint32_t rank) {
    const std::string merged = left + right.substr(std::min(prefix_.size(), right.size()));
    merges_[key(known_id(left), known_id(right))] = {rank, known_id(merged)};
  }

  // An unknown token comes after the bytes that follow it, as in the package.
  void add_characters(std::string_view word, TokenIds& ids) const {
    bool owes_unknown = false;
    const auto settle = [&] {
      if (std::exchange(owes_unknown, false) && unknown_) ids.push_back(known_id(*unknown_));
    };
    std::string marked;
    for (size_t at = 0; at < word.size();) {
      std::string_view token = word.substr(at, character_bytes(word[at]));
      const bool is_first = at == 0;
      at += token.size();
      if (!prefix_.empty() || !suffix_.empty()) {
        marked.assign(is_first ? "" : prefix_).append(token);
        token = marked.append(at == word.size() ? suffix_ : "");
      }
      if (const int32_t id = vocabulary_.id_of(token); id != kNoToken) {
        settle();
        ids.push_back(id);
      } else if (!bytes_.spell(token, ids)) {
        if (!fuses_unknown_) settle();
        owes_unknown = true;
      }
    }
    settle();
  }

  // Leaves kNoToken where a token was merged into the one before.
  void merge(std::span<int64_t> ids) const {
    if (ids.size() < 2) return;
    struct Links {
      size_t previous;
      size_t next;
    };
    std::vector<Links> links(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) links[i] = {i - 1, i + 1};
    const auto merge_at = [&](size_t left) -> const Merge* {
      if (left >= ids.size() || links[left].next >= ids.size()) return nullptr;
      const auto found = merges_.find(key(ids[left], ids[links[left].next]));
      return found != merges_.end() ? &found->second : nullptr;
    };

    using Candidate = std::pair<uint32_t, size_t>;
    std::vector<Candidate> room;
    room.reserve(2 * ids.size());
    std::priority_queue candidates(std::greater<>(), std::move(room));
    const auto offer = [&](size_t left) {
      if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
    };
    for (size_t i = 0; i < ids.size(); ++i) offer(i);

    while (!candidates.empty()) {
      const auto [rank, left] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(left);
      if (merge == nullptr || merge->rank != rank) continue;
      const size_t right = links[left].next;
      ids[left] = merge->id;
      ids[right] = kNoToken;
      links[left].next = links[right].next;
      if (links[left].next < ids.size()) links[links[left].next].previous = left;
      offer(links[left].previous);
      offer(left);
    }
  }

  const Vocabulary& vocabulary_;
  ByteFallback bytes_;
  std::string prefix_;
  std::string suffix_;
  bool fuses_unknown_;
  bool prefers_whole_words_;
  std::optional<std::string> unknown_;
  ska::flat_hash_map<uint64_t, Merge> merges_;
};

}  // namespace

Speller read_byte_pairs(const Json& model, const Vocabulary& vocabulary) {
  return BytePairs(model, vocabulary);
}

}  // namespace torchrig::detail
