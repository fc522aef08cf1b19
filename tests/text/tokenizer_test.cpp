#include <thread>

#include "tests/text/fuzzer.h"

namespace {

rig::Tokenizer small_tokenizer_in(const TempFolder& folder, size_t kind) {
  std::ofstream(folder / "tokenizer.json") << TokenizerFuzzer::small_tokenizer(kind);
  return rig::Tokenizer(folder / "");
}

TEST(Tokenizer, EncodesAndDecodes) {
  const TempFolder folder;
  const rig::Tokenizer tokenizer = small_tokenizer_in(folder, 0);
  const std::vector<int64_t> ids = tokenizer.encode("BAB c");
  EXPECT_THAT(ids, testing::ElementsAre(0, 4, 5, 6, 2, 1));
  EXPECT_EQ(tokenizer.decode(ids), "bab? [SEP]");
  EXPECT_THAT(tokenizer.encode_pair("a", "b").type_ids, testing::ElementsAre(0, 0, 0, 1, 1));
  EXPECT_EQ(tokenizer.id_of("Ab"), 7);
  EXPECT_EQ(tokenizer.id_of("c"), std::nullopt);
  EXPECT_EQ(tokenizer.token_of(5), "##a");
  EXPECT_EQ(tokenizer.token_of(8), std::nullopt);
  EXPECT_EQ(tokenizer.size(), 8);
}

TEST(Docs, ATokenizerMakesABatch) {
  const TempFolder temporary;
  small_tokenizer_in(temporary, 0);
  const std::filesystem::path folder = temporary / "";

  const rig::Tokenizer tokenizer(folder);  // Or the file itself.
  const std::vector<int64_t> ids = tokenizer.encode("A bab");
  const std::string text = tokenizer.decode(ids);
  const rig::TokenBatch batch = tokenizer.encode_batch({"a", "b a b"}, {.max_length = 128});

  EXPECT_EQ(text, "a bab [SEP]");
  EXPECT_TRUE(batch.attention_mask.sum(1).equal(torch::tensor({3, 5})));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const TempFolder folder;
  const rig::Tokenizer tokenizer = small_tokenizer_in(folder, 0);
  for (const std::string fault : {"\xff", "\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_THAT([&] { tokenizer.encode("ab" + fault); },
                testing::ThrowsMessage<rig::Error>(testing::HasSubstr("not UTF-8 at byte 2")));
  }
}

TEST(Tokenizer, ReadsATextFileAsEditorsSaveIt) {
  const TempFolder folder;
  const rig::Tokenizer tokenizer = small_tokenizer_in(folder, 1);
  const auto ids_of_file = [&](const std::string& bytes) {
    std::ofstream(folder / "text.txt") << bytes;
    return tokenizer.encode_file(folder / "text.txt");
  };
  using std::string_literals::operator""s;
  for (const std::string& bytes :
       {"a\n\u00e9"s, "\ufeffa\r\n\u00e9"s, "a\r\u00e9"s, "\xff\xfe\x61\0\r\0\n\0\xe9\0"s})
    EXPECT_EQ(ids_of_file(bytes), tokenizer.encode("a\n\u00e9"));
  EXPECT_THAT([&] { ids_of_file("a\nb\xe9 c"); },
              testing::ThrowsMessage<rig::Error>(testing::HasSubstr("line 2")));
}

TEST(Tokenizer, ServesSeveralThreadsAtOnce) {
  const TempFolder folder;
  const rig::Tokenizer tokenizer = small_tokenizer_in(folder, 1);
  std::vector<std::jthread> threads;
  for (const std::string text : {"aab  a.b", "b aaaa 7", "\u00e9 aa"}) {
    threads.emplace_back([&, text, expected = tokenizer.encode(text)] {
      for (int i = 0; i < 2000; ++i) ASSERT_EQ(tokenizer.encode(text), expected);
    });
  }
}

TEST(DamagedTokenizers, AreReadOrRefusedWithAnError) {
  TokenizerFuzzer fuzzer(1);
  for (size_t kind = 0; kind < kSmallTokenizers.size(); ++kind)
    ASSERT_TRUE(fuzzer.try_one(/*damage=*/false)) << kind;
  int refused = 0;
  for (int i = 0; i < 600; ++i) refused += fuzzer.try_one() ? 0 : 1;
  EXPECT_GT(refused, 200);
  EXPECT_LT(refused, 590);
}

}  // namespace
