#include "tests/io/fuzzer.h"

namespace {

TEST(DamagedFiles, AreReadOrRefusedWithAnError) {
  Fuzzer fuzzer(1);
  for (size_t kind = 0; kind < fuzzer.kinds(); ++kind)
    ASSERT_TRUE(fuzzer.try_one(/*damage=*/false)) << kind;
  int refused = 0;
  for (int i = 0; i < 6000; ++i) refused += fuzzer.try_one() ? 0 : 1;
  EXPECT_GT(refused, 3000);
}

}  // namespace
