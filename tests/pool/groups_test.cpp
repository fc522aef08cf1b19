#include <random>

#include "tests/support/support.h"

namespace {

Tensor padded(const Tensor& tensor) {
  const Tensor bytes = tensor.detach().contiguous().view(-1).view(torch::kByte);
  return torch::constant_pad_nd(bytes, {0, (512 - (bytes.numel() % 512)) % 512});
}

TEST(Groups, HaveParametersThenFloatBuffersThenTheRest) {
  nn::BatchNorm1d norm(3);
  norm(torch::randn({4, 3}));
  const nn::Linear linear(64, 2);
  const nn::Sequential inner(norm, nn::ReLU());
  Bag root;
  root.register_module("inner", inner);
  root.register_module("fc", linear);

  const auto shape = rig::group_to_shape({inner, linear});
  EXPECT_EQ(shape.shapes,
            (std::vector<std::vector<int64_t>>{{3}, {3}, {2, 64}, {2}, {3}, {3}, {}}));
  EXPECT_TRUE(shape.parameters.at(2).is_same(linear->weight));
  EXPECT_TRUE(shape.buffers.at(1).module == norm && shape.buffers[1].key == "running_var");
  EXPECT_EQ(shape.leaves.size(), 3);

  const auto batch = rig::group_to_batch({inner, linear}, root);
  const Tensor expected = torch::cat(
      {padded(norm->weight), padded(norm->bias), padded(linear->weight), padded(linear->bias),
       padded(norm->running_mean), padded(norm->running_var), padded(norm->num_batches_tracked)});
  EXPECT_EQ(batch.tensor.scalar_type(), torch::kFloat);
  EXPECT_TRUE(same(batch.tensor.view(torch::kByte), expected));
  EXPECT_THAT(batch.module_names, ElementsAre("root->inner->0", "root->inner->1", "root->fc"));
  EXPECT_THAT(rig::group_to_batch({inner, linear}).module_names, ElementsAre("0->0", "0->1", "1"));
  EXPECT_FALSE(rig::group_to_batch({nn::ReLU()}).tensor.defined());
}

TEST(Groups, LoseNothingThroughReleaseAndBind) {
  const auto make = [] {
    torch::manual_seed(0);
    auto bag = std::make_shared<Bag>();
    bag->register_module("attention", nn::MultiheadAttention(4, 2));
    bag->parameter("tied", bag->parameter("strided", torch::randn({3, 5}, torch::kHalf).t()));
    bag->register_buffer("mask", torch::rand(3) > 0.5);
    return bag;
  };
  const auto bag = make();
  const Tensor block = rig::group_to_batch({bag}).tensor;
  EXPECT_EQ(block.scalar_type(), torch::kByte);
  EXPECT_EQ(block.numel(), 6 * 512);
  rig::release_group({bag});
  EXPECT_THAT(error_of<c10::Error>([&] { bag->parameters()[0].sum(); }), HasSubstr("was released"));
  EXPECT_EQ(rig::count_parameters(bag), rig::count_parameters(make()));
  EXPECT_THAT(error_of([&] { rig::bind_group({bag}, block.slice(0, 512)); }),
              HasSubstr("3072 bytes"));
  rig::bind_group({bag}, block);
  EXPECT_TRUE(same_state(bag, make()));
  EXPECT_EQ(bag->parameters()[1].data_ptr(), block.data_ptr());
}

TEST(Planner, MatchesBruteForce) {
  std::mt19937_64 random(0);
  std::exponential_distribution<double> cost;
  for (int trial = 0; trial < 400; ++trial) {
    std::vector<rig::detail::StageCost> stages(1 + (random() % 10));
    for (auto& stage : stages) stage = {cost(random), cost(random) * (trial % 3)};
    const double overhead = cost(random) * (trial % 5) / 4;
    double best = INFINITY;
    for (size_t cuts = 0; cuts < size_t{1} << (stages.size() - 1); ++cuts) {
      std::vector<size_t> starts{0};
      for (size_t i = 1; i < stages.size(); ++i) {
        if ((cuts >> (i - 1) & 1U) != 0) starts.push_back(i);
      }
      best = std::min(best, rig::detail::finish_time(stages, starts, overhead));
    }
    EXPECT_NEAR(rig::detail::finish_time(stages, rig::detail::best_group_starts(stages, overhead),
                                         overhead),
                best, 1e-7);
  }
  EXPECT_EQ(rig::detail::finish_time({{2, 1}, {3, 9}, {1, 1}}, {0, 2}, 0.5), 16.5);
}

}  // namespace
