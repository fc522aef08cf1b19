#include "tests/support/support.h"

namespace {

std::vector<double> draw_from_all() {
  return {torch::rand(1).item<double>(), static_cast<double>(std::rand()),
          static_cast<double>(rig::random_engine()())};
}

TEST(Seeds, SeedEveryGeneratorAndCanBePreserved) {
  const int64_t seed = rig::improve_reproducibility();
  const auto first = draw_from_all();
  const auto second = draw_from_all();
  EXPECT_EQ(rig::improve_reproducibility(seed), seed);
  for (int i = 0; i < 3; ++i) {
    const rig::PreserveRandomState scope;
    EXPECT_EQ(draw_from_all(), first);
  }
  EXPECT_EQ(draw_from_all(), first);
  EXPECT_EQ(draw_from_all(), second);
  EXPECT_NE(rig::improve_reproducibility(), seed);
  EXPECT_TRUE(at::globalContext().deterministicCuDNN() && !at::globalContext().benchmarkCuDNN());
}

TEST(Seeds, OutOfRangeIsAnErrorThatGivesTheRange) {
  EXPECT_EQ(rig::improve_reproducibility(4294966271, {.deterministic = true}), 4294966271);
  EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
  at::globalContext().setDeterministicAlgorithms(false, false);
  for (const int64_t seed : {int64_t{-1}, int64_t{4294966272}}) {
    EXPECT_THAT(error_of([&] { rig::improve_reproducibility(seed); }),
                HasSubstr("0 to 4294966271"));
  }
}

}  // namespace
