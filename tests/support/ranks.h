#pragma once

#include "tests/support/support.h"

// Every rank runs these tests together. They use EXPECT only: a rank that left a test early would
// put all later collectives out of step.

/// This rank's rows of a batch that all ranks have in full.
inline Tensor own_rows(const Tensor& joined) {
  const rig::World world;
  return joined.tensor_split(world.size())[world.rank()];
}

/// Rank 0's.
inline std::filesystem::path common_run_folder(const TempFolder& own) {
  std::string folder = own / "run";
  rig::World().broadcast(torch::from_blob(folder.data(), {std::ssize(folder)}, torch::kByte));
  return folder;
}

inline testing::AssertionResult same_on_all_ranks(const Tensor& tensor) {
  for (const Tensor& other : rig::World().gather(tensor.is_sparse() ? tensor.to_dense() : tensor)) {
    if (auto result = same(other, tensor.is_sparse() ? tensor.to_dense() : tensor); !result)
      return result;
  }
  return testing::AssertionSuccess();
}

/// Compares with a copy that took the sum of all ranks' losses in one process.
inline void expect_mean_gradients(const rig::ModuleView& module, const rig::ModuleView& reference,
                                  double tolerance = 1e-5) {
  const auto own = rig::parameters(module);
  const auto expected = rig::parameters(reference);
  for (size_t i = 0; i < own.size(); ++i) {
    EXPECT_EQ(own[i].grad().defined(), expected[i].grad().defined()) << "parameter " << i;
    if (!own[i].grad().defined() || !expected[i].grad().defined()) continue;
    EXPECT_EQ(own[i].grad().is_sparse(), expected[i].grad().is_sparse()) << "parameter " << i;
    EXPECT_TRUE(close(own[i].grad().to_dense(), expected[i].grad().to_dense() / rig::World().size(),
                      tolerance))
        << "parameter " << i;
    EXPECT_TRUE(same_on_all_ranks(own[i].grad()));
  }
}
