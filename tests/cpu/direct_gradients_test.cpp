#include <thread>

#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "tests/cpu/tuned.h"
#include "torchrig/core/gradients.h"
#include "torchrig/core/tensors.h"

namespace {

constexpr int64_t kWords = 1024;
constexpr int64_t kWidth = 256;

// A table that is looked up, and is the last layer too, around a layer with GPT-2's layout.
struct TiedModel {
  Tensor loss() const {
    const Tensor rows = torch::embedding(table, tokens, /*padding_idx=*/3).flatten(0, 1);
    const Tensor hidden = torch::addmm(bias, rows, up).tanh().narrow(1, 0, kWidth);
    return torch::cross_entropy_loss(torch::linear(hidden, table), tokens.flatten());
  }

  Tensor table = (torch::manual_seed(0), torch::randn({kWords, kWidth}).div(8).requires_grad_());
  Tensor up = torch::randn({kWidth, kWords}).div(8).requires_grad_();
  Tensor bias = torch::randn(kWords).requires_grad_();
  Tensor tokens = torch::randint(9, {2, 10}, torch::kLong);
};

// Runs a program with stock LibTorch and with direct gradients, and compares all that it returns.
void expect_as_stock(const std::function<std::vector<Tensor>(TiedModel&)>& program) {
  const auto run = [&] {
    TiedModel model;
    std::vector<Tensor> results = program(model);
    results.insert(results.end(), {model.table.grad(), model.up.grad(), model.bias.grad()});
    return results;
  };
  const auto theirs = run();
  const auto ours = tuned(run);
  ASSERT_EQ(ours.size(), theirs.size());
  for (size_t i = 0; i < ours.size(); ++i) {
    ASSERT_EQ(ours[i].defined(), theirs[i].defined()) << i;
    if (!ours[i].defined()) continue;
    ASSERT_EQ(ours[i].layout(), theirs[i].layout()) << i;
    EXPECT_TRUE(close(ours[i].to_dense(), theirs[i].to_dense())) << i;
    if (!ours[i].is_sparse()) {
      EXPECT_EQ(ours[i].strides(), theirs[i].strides()) << i;
    }
  }
}

TEST(DirectGradients, AccumulateAsLibTorchDoes) {
  expect_as_stock([](TiedModel& m) {
    m.loss().backward();
    const Tensor first = m.table.grad().clone();
    const Tensor alias = m.table.grad();
    (m.loss() + m.table.square().mean() + m.loss()).backward();
    return std::vector{first, alias};
  });
}

TEST(DirectGradients, MakeNoTemporaryOfAWeightsSize) {
  const auto bytes_kept_after_a_second_pass = [](bool direct) {
    const Variable kernels("TORCHRIG_KERNELS", direct ? "auto" : "stock");
    const rig::CpuTuning tuning;
    const Tensor table = torch::randn({8192, 512}).requires_grad_();
    table.mutable_grad() = torch::zeros_like(table);
    torch::linear(torch::embedding(table, torch::arange(8)), table).sum().backward();
    return rig::cached_memory_bytes();
  };
  EXPECT_GE(bytes_kept_after_a_second_pass(false), 16 << 20);
  EXPECT_LT(bytes_kept_after_a_second_pass(true), 8 << 20);
}

TEST(DirectGradients, GiveTheSameBitsFromZerosAsFromNoGradient) {
  const auto gradient = [](bool from_zeros) {
    return tuned([&] {
      const TiedModel m;
      if (from_zeros) m.table.mutable_grad() = torch::zeros_like(m.table);
      (m.loss() + m.table.square().mean() + m.loss()).backward();
      return m.table.grad();
    });
  };
  EXPECT_TRUE(same(gradient(true), gradient(false)));
}

TEST(DirectGradients, ShowAHookTheWholeGradientOfThePass) {
  expect_as_stock([](TiedModel& m) {
    m.loss().backward();
    std::vector<Tensor> seen;
    const Tensor loss = m.loss();
    m.table.register_hook([&](const Tensor& g) { return seen.emplace_back(g.clone()) * 2; });
    loss.backward();
    return seen;
  });
}

TEST(DirectGradients, CallTheHookAfterAccumulationOnceWithTheWholeSum) {
  expect_as_stock([](TiedModel& m) {
    std::vector<Tensor> seen;
    const auto owner = std::make_shared<bool>();
    for (const Tensor& weight : {m.table, m.up}) {
      rig::detail::after_gradient(weight, owner,
                                  [&](const Tensor& leaf) { seen.push_back(leaf.grad().clone()); });
    }
    m.loss().backward();
    (m.table.sum() + m.loss() + m.table.square().sum()).backward();
    return seen;
  });
}

TEST(DirectGradients, ServeHooksOnTheTransposeAndOnTheNode) {
  expect_as_stock([](TiedModel& m) {
    const Tensor x = torch::randn({8, kWidth});
    const Tensor transposed = m.table.t();
    transposed.retain_grad();
    const Tensor first = x.mm(transposed);
    const Tensor second = x.mm(m.up);
    const Tensor third = x.mm(m.up);
    third.retain_grad();
    third.register_hook([](const Tensor& g) { return g * 3; });
    Tensor from_node;
    second.grad_fn()->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [&](const auto& results, const auto& /*inputs*/) {
          from_node = results[1].clone();
          return results;
        }));
    EXPECT_EQ(second.grad_fn()->name(), "MmBackward0");
    (first + second + third).square().mean().backward();
    return std::vector{transposed.grad(), third.grad(), from_node};
  });
}

TEST(DirectGradients, LeaveGradAloneInAutogradGradAndForOtherInputs) {
  expect_as_stock([](TiedModel& m) {
    const Tensor loss = m.loss();
    auto results = torch::autograd::grad({loss}, {m.table, m.up}, {}, /*retain_graph=*/true);
    loss.backward({}, true, false, std::vector{m.bias});
    return results;
  });
}

TEST(DirectGradients, AllowDoubleBackward) {
  expect_as_stock([](TiedModel& m) {
    const auto first = torch::autograd::grad({m.loss()}, {m.up, m.bias}, {}, true, true);
    (first[0].square().sum() + first[1].square().sum()).backward();
    return first;
  });
}

TEST(DirectGradients, FollowAWeightThatIsFrozenOrGivenAnotherGradientAfterForward) {
  expect_as_stock([](TiedModel& m) {
    const Tensor loss = m.loss();
    m.up.set_requires_grad(false);
    m.table.mutable_grad() = torch::eye(kWords, kWidth).to_sparse();
    loss.backward();
    return std::vector<Tensor>();
  });
}

TEST(DirectGradients, KeepTheLayoutOfAWeightThatIsStoredByColumns) {
  expect_as_stock([](TiedModel& m) {
    for (const Tensor& weight : {m.table, m.up}) weight.set_data(weight.t().contiguous().t());
    m.loss().backward();
    m.loss().backward();
    return std::vector<Tensor>();
  });
}

TEST(DirectGradients, LeaveAnEmbeddingsOptionsAndAnAlphaToLibTorch) {
  expect_as_stock([](TiedModel& m) {
    torch::embedding(m.table, m.tokens, -1, false, /*sparse=*/true).sum().backward();
    const Tensor sparse = m.table.grad().clone();
    torch::embedding(m.table, m.tokens, -1, /*scale_grad_by_freq=*/true).sum().backward();
    torch::embedding(m.table, m.tokens.to(torch::kInt)[0][0]).sum().backward();
    torch::embedding(m.table, m.tokens.narrow(0, 0, 0)).sum().backward();
    torch::addmm(m.bias, torch::ones({4, kWidth}), m.up, 2, 3).sum().backward();
    return std::vector{sparse};
  });
}

TEST(DirectGradients, RefuseAChangedInputAndASecondBackward) {
  tuned([] {
    const TiedModel m;
    const Tensor x = torch::randn({8, kWidth});
    const Tensor once = x.mm(m.up).sum();
    once.backward();
    EXPECT_THAT(error_of<c10::Error>([&] { once.backward(); }), HasSubstr("a second time"));
    const Tensor stale = x.mm(m.up).sum();
    x.add_(1);
    EXPECT_THAT(error_of<c10::Error>([&] { stale.backward(); }), HasSubstr("inplace operation"));
  });
}

TEST(DirectGradients, AddUpBackwardPassesOfSeveralThreads) {
  tuned([] {
    const TiedModel m;
    const auto passes = [&] {
      for (int i = 0; i < 50; ++i) torch::ones({4, kWidth}).mm(m.up).sum().backward();
    };
    std::jthread other(passes);
    passes();
    other.join();
    EXPECT_TRUE(same(m.up.grad(), torch::full_like(m.up, 400)));
  });
}

TEST(DirectGradients, FreeALongChainWithoutRecursion) {
  tuned([] {
    const Tensor weight = torch::zeros({512, 512}).requires_grad_();
    Tensor state = torch::zeros({0, 512});
    for (int i = 0; i < 60'000; ++i) state = state.mm(weight);
    state.reset();
    EXPECT_EQ(weight.use_count(), 1);
  });
}

}  // namespace
