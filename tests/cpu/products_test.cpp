#include "torchrig/cpu/products.h"

#include <random>

#include <ATen/Parallel.h>

#include "tests/cpu/tuned.h"
#include "torchrig/cpu/processor.h"

namespace {

using rig::detail::Product;

std::atomic<int> kernel_calls = 0;

// Runs our kernel, and counts the calls.
class Products : public testing::Test {
 protected:
  void SetUp() override {
    const auto set = rig::detail::instruction_set();
    static const auto kernel = set ? rig::detail::product_kernel(*set) : nullptr;
    if (kernel == nullptr) GTEST_SKIP() << "torchrig has no kernel for this processor";
    kernel_calls = 0;
    rig::detail::use_product_kernel([](const Product& product) {
      ++kernel_calls;
      kernel(product);
    });
    torch::manual_seed(0);
  }
  void TearDown() override { rig::detail::use_product_kernel(nullptr); }

  template <typename Work>
  static auto stock(const Work& work) {
    rig::detail::use_product_kernel(nullptr);
    return work();
  }
};

// By rows, by columns, with gaps, or with a repeated row or column, and at any offset. NaN fills
// what lies between its elements.
Tensor strided_matrix(std::mt19937& random, int64_t rows, int64_t columns) {
  const auto gap = static_cast<int64_t>(random() % 3 * (random() % 9));
  const std::array<std::array<int64_t, 2>, 8> choices{{{columns + gap, 1},
                                                       {columns + gap, 1},
                                                       {1, rows + gap},
                                                       {1, rows + gap},
                                                       {columns, 1},
                                                       {2 * columns + gap, 2},
                                                       {0, 1},
                                                       {1, 0}}};
  const auto strides = choices[random() % choices.size()];
  const std::array distinct{strides[0] == 0 ? 1 : rows, strides[1] == 0 ? 1 : columns};
  const Tensor memory = torch::full({(rows * strides[0]) + (columns * strides[1]) + 20}, NAN);
  const auto offset = static_cast<int64_t>(random() % 17);
  memory.as_strided(distinct, strides, offset).normal_();
  return memory.as_strided({rows, columns}, strides, offset);
}

TEST_F(Products, AgreeWithFloat64ForAnyShapesStridesAndFactors) {
  std::mt19937 random(7);
  const auto pick = [&](auto... values) {
    return std::array{values...}[random() % sizeof...(values)];
  };
  const auto size = [&](int least, int most) { return least + random() % (most - least + 1); };
  int ours = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const int64_t few = pick(size(0, 5), size(4, 40), size(4, 40), size(41, 140), size(120, 300));
    const int64_t many = pick(size(0, 2), size(128, 200), size(128, 400), size(1000, 2300));
    const int64_t n =
        pick(size(0, 2), size(128, 160), size(128, 300), many > 400 ? 129 : size(700, 1200));
    const auto [m, k] = trial % 3 == 0 ? std::pair(many, few) : std::pair(few, many);
    const Tensor a = strided_matrix(random, m, k);
    const Tensor b = strided_matrix(random, k, n);
    const Tensor bias =
        pick(torch::randn({}), torch::randn(n), torch::randn({m, 1}), strided_matrix(random, m, n));
    const int form = static_cast<int>(random() % 5);
    const double alpha = form < 2 ? 1 : pick(1.0, 1.0, -0.75, 0.0);
    const double beta = form < 2 ? 0 : pick(1.0, 0.0, 2.5);
    const Tensor frame = torch::full({m + 2, n + 5}, NAN);
    Tensor out = frame.narrow(0, 1, m).narrow(1, 2, n);

    const int calls = kernel_calls;
    if (form == 0) out.copy_(a.mm(b));
    if (form == 1) torch::mm_out(out, a, b);
    if (form == 2) out.copy_(torch::addmm(bias, a, b, beta, alpha));
    if (form == 3) torch::addmm_out(out, bias, a, b, beta, alpha);
    if (form == 4) out.copy_(bias).addmm_(a, b, beta, alpha);
    ours += kernel_calls > calls ? 1 : 0;

    const auto wide = [](const Tensor& t) { return t.to(torch::kDouble); };
    const Tensor exact = torch::addmm(wide(bias), wide(a), wide(b), beta, alpha);
    const Tensor scale = torch::addmm(wide(bias).abs(), wide(a).abs(), wide(b).abs(), beta);
    const std::string where = c10::str("trial ", trial, ": ", a.sizes(), a.strides(), " by ",
                                       b.sizes(), b.strides(), " in form ", form);
    ASSERT_TRUE((out - exact).abs().le(1e-5 * scale).all().item<bool>()) << where;
    ASSERT_EQ(frame.isnan().sum().item<int64_t>(), frame.numel() - out.numel()) << where;
  }
  EXPECT_GT(ours, 80);
}

// The forward product, dX and dW of a layer.
std::vector<Tensor> layer_products(const Tensor& x, const Tensor& weight, const Tensor& dy) {
  return {x.mm(weight.t()), dy.mm(weight), dy.t().mm(x)};
}

TEST_F(Products, PutNanAndInfinityWhereLibTorchDoes) {
  const Tensor x = torch::rand({13, 131}) + 1;
  const Tensor weight = torch::rand({150, 131}) + 1;
  const Tensor dy = torch::rand({13, 150}) + 1;
  x[12][130] = INFINITY;
  x[0][3] = NAN;
  weight[149][0] = -INFINITY;
  dy[5][149] = 0;
  const auto ours = layer_products(x, weight, dy);
  EXPECT_GE(kernel_calls, 3);
  const Tensor ignored = torch::addmm(torch::full({131}, NAN), dy, weight.nan_to_num(0, 0, 0), 0);
  EXPECT_TRUE(ignored.isfinite().all().item<bool>());
  const auto theirs = stock([&] { return layer_products(x, weight, dy); });
  for (size_t i = 0; i < ours.size(); ++i)
    EXPECT_TRUE(torch::allclose(ours[i], theirs[i], 1e-5, 0, /*equal_nan=*/true)) << i;
}

TEST_F(Products, GiveTheSameBitsOnAnyNumberOfThreads) {
  const Tensor x = torch::randn({37, 1100});
  const Tensor weight = torch::randn({1301, 1100});
  const Tensor dy = torch::randn({37, 1301});
  const auto on_threads = [&](int count) {
    const Threads threads(count);
    return layer_products(x, weight, dy);
  };
  const auto alone = on_threads(1);
  const auto shared = on_threads(3);
  for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(same(alone[i], shared[i])) << i;
}

TEST_F(Products, RaiseLibTorchsErrors) {
  const Tensor a = torch::randn({16, 256});
  const Tensor b = torch::randn({256, 256});
  Tensor whole_numbers = torch::zeros({16, 256}, torch::kLong);
  Tensor repeated = torch::zeros({1, 256}).expand({16, 256});
  const std::vector<std::function<Tensor()>> faults{
      [&] { return a.mm(b.narrow(0, 0, 255)); },
      [&] { return a.mm(b.to(torch::kDouble)); },
      [&] { return a[0].mm(b); },
      [&] { return torch::addmm(torch::zeros(255), a, b); },
      [&] { return torch::addmm(torch::zeros({1, 16, 256}), a, b); },
      [&] { return torch::addmm(torch::zeros(256, torch::kDouble), a, b); },
      [&] { return torch::addmm(torch::zeros(256), a, b, 1, 1e300); },
      [&] { return torch::zeros(256).addmm_(a, b); },
      [&] { return torch::mm_out(whole_numbers, a, b); },
      [&] { return repeated.addmm_(a, b); }};
  const auto messages = [&] {
    std::vector<std::string> all;
    for (const auto& fault : faults) {
      const std::string message = error_of<std::exception>(fault);
      all.push_back(message.substr(0, message.find('\n')));
    }
    return all;
  };
  const auto ours = messages();
  EXPECT_EQ(ours, stock(messages));
  EXPECT_THAT(ours[0], HasSubstr("cannot be multiplied"));
}

TEST_F(Products, ResizeAnOutputAndLeaveOtherKindsOfTensorToLibTorch) {
  const Tensor a = torch::randn({16, 256});
  const Tensor b = torch::randn({256, 256});
  const Tensor expected = a.to(torch::kDouble).mm(b.to(torch::kDouble)).to(torch::kFloat);
  Tensor out = torch::empty(0);
  EXPECT_TRUE(close(torch::mm_out(out, a, b), expected, 1e-4));
  EXPECT_TRUE(close(a.to_sparse().mm(b), expected, 1e-4));
  EXPECT_TRUE(close(torch::_neg_view(a).mm(b), -expected, 1e-4));
  EXPECT_TRUE(a.to(torch::kMeta).mm(b.to(torch::kMeta)).is_meta());
}

TEST_F(Products, LeaveLargeShapesAndLowerPrecisionsToLibTorch) {
  torch::randn({600, 600}).mm(torch::randn({600, 600}));
  at::globalContext().setFloat32MatmulPrecision("medium");
  torch::randn({16, 256}).mm(torch::randn({256, 256}));
  at::globalContext().setFloat32MatmulPrecision("highest");
  EXPECT_EQ(kernel_calls, 0);
  torch::randn({16, 256}).mm(torch::randn({256, 256}));
  EXPECT_GT(kernel_calls, 0);
}

TEST_F(Products, LeaveSmallWeightsToLibTorchOnAXeon) {
  rig::detail::use_product_kernel([](const Product&) { ++kernel_calls; },
                                  rig::detail::Bounds::kXeon);
  const Threads one(1);
  layer_products(torch::randn({20, 200}), torch::randn({200, 200}), torch::randn({20, 200}));
  EXPECT_EQ(kernel_calls, 0);
  layer_products(torch::randn({20, 800}), torch::randn({800, 800}), torch::randn({20, 800}));
  EXPECT_EQ(kernel_calls, 3);
}

TEST_F(Products, TakeLargeShapesOnZen5) {
  rig::detail::use_product_kernel(
      rig::detail::product_kernel(
          rig::detail::instruction_set().value_or(rig::detail::InstructionSet::kAvx2)),
      rig::detail::Bounds::kZen5);
  for (const auto& [rows, in, out] : {std::tuple(1001, 530, 777), {33, 65, 70}, {2050, 64, 67}}) {
    const Tensor x = torch::randn({rows, in});
    const Tensor weight = torch::randn({out, in});
    const Tensor dy = torch::randn({rows, out});
    for (const auto& [a, b] : {std::pair(x, weight.t()), {dy, weight}, {dy.t(), x}}) {
      const Tensor exact = a.to(torch::kDouble).mm(b.to(torch::kDouble));
      EXPECT_TRUE(close(a.mm(b), exact.to(torch::kFloat), 1e-3));
    }
  }
  rig::detail::use_product_kernel([](const Product&) { ++kernel_calls; },
                                  rig::detail::Bounds::kZen5);
  const Threads one(1);
  torch::randn({31, 100}).mm(torch::randn({100, 100}));
  EXPECT_EQ(kernel_calls, 0);
  torch::randn({600, 600}).mm(torch::randn({600, 600}));
  EXPECT_EQ(kernel_calls, 1);
}

TEST_F(Products, AreOnWhileAWorldLivesUnlessTurnedOff) {
  const Tensor x = torch::randn({16, 2000});
  const Tensor weight = torch::randn({2000, 256});
  const Tensor ours = x.mm(weight);
  const Tensor theirs = stock([&] { return x.mm(weight); });
  ASSERT_FALSE(ours.equal(theirs));
  const auto in_world = [&](const char* kernels, bool option) {
    const Variable choice("TORCHRIG_KERNELS", kernels);
    const rig::World world({.device_type = torch::kCPU, .fast_kernels = option});
    return x.mm(weight);
  };
  EXPECT_TRUE(same(in_world("torchrig", true), ours));
  EXPECT_TRUE(same(x.mm(weight), theirs));
  EXPECT_TRUE(same(in_world("torchrig", false), theirs));
  EXPECT_TRUE(same(in_world(" Stock", true), theirs));
  EXPECT_TRUE(same(in_world("", true), rig::detail::measured_bounds() ? ours : theirs));
  EXPECT_THAT(error_of([&] { return in_world("fast", true); }),
              HasSubstr("auto, stock or torchrig"));
}

TEST(Autocast, WarnsOnlyWhereThePrecisionIsEmulated) {
  if (torch::cuda::is_available()) GTEST_SKIP() << "the work is on a GPU";
  const auto warnings_of_two_scopes = [] {
    const Warnings warnings;
    for (int i = 0; i < 2; ++i) const rig::Autocast scope(rig::Precision::BFloat16);
    const bool is_slow = rig::fastest_precision(torch::kCPU) == rig::Precision::Float32;
    std::exit(warnings.seen.size() == (is_slow ? 1 : 0) ? 0 : 1);
  };
  // In a new process, where no other test has had the warning.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(warnings_of_two_scopes(), testing::ExitedWithCode(0), "");
}

}  // namespace
