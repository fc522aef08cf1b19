#pragma once

#include <fstream>
#include <random>

#include <nlohmann/json.hpp>

#include "tests/support/support.h"
#include "torchrig/text/tokenizer.h"

/// Small files of each kind of model, which have most kinds of steps between them.
inline constexpr std::array<std::string_view, 3> kSmallTokenizers{
    R"({"added_tokens":[{"id":0,"content":"[CLS]","single_word":false,"lstrip":false,"rstrip":false,"normalized":false,"special":true},
          {"id":7,"content":"Ab","single_word":true,"lstrip":true,"rstrip":true,"normalized":true,"special":false}],
        "normalizer":{"type":"BertNormalizer","clean_text":true,"handle_chinese_chars":true,"strip_accents":null,"lowercase":true},
        "pre_tokenizer":{"type":"BertPreTokenizer"},
        "post_processor":{"type":"BertProcessing","cls":["[CLS]",0],"sep":["[SEP]",1]},
        "decoder":{"type":"WordPiece","prefix":"##","cleanup":true},
        "model":{"type":"WordPiece","unk_token":"?","continuing_subword_prefix":"##","max_input_chars_per_word":100,
          "vocab":{"[CLS]":0,"[SEP]":1,"?":2,"a":3,"b":4,"##a":5,"##b":6}}})",
    R"({"normalizer":{"type":"Sequence","normalizers":[{"type":"NFKC"},{"type":"Prepend","prepend":"b"},{"type":"Replace","pattern":{"Regex":" {2,}"},"content":" "}]},
        "pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split","pattern":{"Regex":"[^(\\s|[.,])]+"},"behavior":"Isolated","invert":false},
          {"type":"Digits","individual_digits":true},{"type":"ByteLevel","add_prefix_space":true}]},
        "post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s","type_id":0}},{"Sequence":{"id":"A","type_id":0}}],
          "pair":[{"Sequence":{"id":"A","type_id":0}},{"Sequence":{"id":"B","type_id":1}}],"special_tokens":{"s":{"ids":[0]}}},
        "decoder":{"type":"Sequence","decoders":[{"type":"ByteFallback"},{"type":"ByteLevel"},{"type":"Strip","content":" ","start":1,"stop":1}]},
        "model":{"type":"BPE","unk_token":"?","byte_fallback":true,"fuse_unk":true,
          "vocab":{"?":0,"a":1,"b":2,"aa":3,"aab":4,"<0xC3>":5,"<0x83>":6,"\u00c3":7},"merges":["a a",["aa","b"]]}})",
    R"({"normalizer":{"type":"Sequence","normalizers":[{"type":"Precompiled","precompiled_charsmap":"CHARSMAP"},{"type":"Strip","strip_left":true,"strip_right":true}]},
        "pre_tokenizer":{"type":"Metaspace","replacement":"\u2581","prepend_scheme":"first"},
        "decoder":{"type":"Metaspace","replacement":"\u2581"},
        "model":{"type":"Unigram","unk_id":0,"vocab":[["?",0],["\u2581",-1.5],["a",-2.25],["aa",-3.1],["\u2581b",-2]]}})"};

/// Damages those files at random, and uses them on random bytes. Anything but success or a
/// rig::Error is a fault.
class TokenizerFuzzer {
 public:
  explicit TokenizerFuzzer(uint64_t seed) : random_(seed) {}

  static nlohmann::json small_tokenizer(size_t kind) {
    nlohmann::json file = nlohmann::json::parse(kSmallTokenizers.at(kind));
    // A trie of 1,024 bytes that has no key.
    if (kind == 2)
      file["normalizer"]["normalizers"][0]["precompiled_charsmap"] =
          "AAQA" + std::string(1372, 'A');
    return file;
  }

  /// Whether the file was still read.
  bool try_one(bool damage = true) {
    nlohmann::json file = small_tokenizer(turn_++ % kSmallTokenizers.size());
    for (size_t changes = damage ? 1 + (random_() % 2) : 0; changes > 0; --changes) mutate(file);
    std::ofstream(folder_ / "tokenizer.json") << file;
    std::optional<torchrig::Tokenizer> tokenizer;
    for (int i = 0; i < 8; ++i) {
      try {
        if (!tokenizer) tokenizer.emplace(folder_ / "tokenizer.json");
        tokenizer->decode(tokenizer->encode(text()), i % 2 == 0);
        tokenizer->encode_pairs({{text(), text()}}, {.max_length = random_() % 12});
      } catch (const torchrig::Error&) {
        if (!tokenizer) break;
      }
    }
    return tokenizer.has_value();
  }

 private:
  std::string text() {
    static const std::vector<std::string> parts{
        "a", "b",    "aa",     " ",      "  ",     "Ab",     "[CLS]",      "7",
        ".", "\r\n", "\u00e9", "\u0301", "\u2581", "\u4e2d", "\U0001f600", std::string(1, '\0')};
    std::string text;
    for (size_t count = random_() % 12; count > 0; --count) text += parts[random_() % parts.size()];
    if (random_() % 16 == 0) text.insert(random_() % (text.size() + 1), 1, '\xe2');
    return text;
  }

  void mutate(nlohmann::json& file) {
    static const nlohmann::json values = nlohmann::json::parse(
        R"json([null,true,false,0,1,-1,9,1e300,4294967296,"","a","B"," ","a*","(","\\","\\p{","[a","\u00e9",[],{},[[]],["a"]])json");
    nlohmann::json* place = &file;
    while (place->is_structured() && !place->empty() && (place == &file || random_() % 8 != 0))
      place = &*std::next(place->begin(), static_cast<int64_t>(random_() % place->size()));
    if (place->is_string() && place->get<std::string>().size() > 1000) {
      auto& charsmap = place->get_ref<std::string&>();
      for (int i = 0; i < 400; ++i) charsmap[6 + (random_() % 1370)] = "ABhi/+gw"[random_() % 8];
    } else {
      *place = values[random_() % values.size()];
    }
  }

  TempFolder folder_;
  std::mt19937_64 random_;
  size_t turn_ = 0;
};
