// Fusions with gradients, against LibTorch's autograd.

#include <random>

#include "tests/cpu/tuned.h"
#include "tests/inference/written_graph.h"

namespace {

// Smooth functions of two projections, whose values stay near 1.
WrittenGraph random_smooth_graph(uint64_t seed) {
  std::mt19937_64 chance(seed);
  torch::manual_seed(seed);
  WrittenGraph graph;
  const auto x = graph.input(torch::randn({1 + static_cast<int64_t>(chance() % 150), 5}));
  const int64_t width = 1 + static_cast<int64_t>(chance() % 70);
  std::vector made{graph.add("aten::linear(", x, ", ", graph.weight({width, 5}), ')'),
                   graph.add("aten::linear(", x, ", ", graph.weight({width, 5}), ')')};
  for (uint64_t steps = 2 + (chance() % 6); steps > 0; --steps) {
    const auto last = made.back();
    const auto other = made[chance() % made.size()];
    const auto positive = [&] {
      return graph.add("aten::add.Scalar(", graph.add("aten::sigmoid(", other, ')'), ", 0.5)");
    };
    const auto cube = [&] {
      return graph.add("aten::pow.Tensor_Scalar(", graph.add("aten::tanh(", last, ')'), ", 3)");
    };
    const std::array<std::function<std::string()>, 10> ways{
        [&] { return graph.add("aten::silu(", last, ')'); },
        [&] { return graph.add("aten::gelu(", last, ')'); },
        [&] { return graph.add("aten::gelu(", last, R"(, "tanh"))"); },
        [&] { return graph.add("aten::rsub.Scalar(", last, ", 1)"); },
        [&] { return graph.add("aten::add.Tensor(", last, ", ", other, ')'); },
        [&] { return graph.add("aten::sub.Tensor(", other, ", ", last, ')'); },
        [&] { return graph.add("aten::div.Tensor(", last, ", ", positive(), ')'); },
        [&] {
          return graph.add("aten::mul.Tensor(", last, ", ",
                           graph.add("aten::sqrt(", positive(), ')'), ')');
        },
        [&] {
          return graph.add("aten::mul.Tensor(", graph.add("aten::rsqrt(", positive(), ')'), ", ",
                           last, ')');
        },
        cube};
    made.push_back(ways[chance() % ways.size()]());
    // So that one input of a later chain is made of another.
    if (chance() % 5 == 0) made.push_back(graph.add("aten::sin(", made.back(), ')'));
  }
  graph.give(made.back());
  return graph;
}

TEST(Trained, RandomChainsHaveLibTorchsFirstAndSecondGradients) {
  int fused = 0;
  for (uint64_t seed = 0; seed < 120; ++seed) {
    const Threads threads(1 + static_cast<int>(seed % 2));
    WrittenGraph graph = random_smooth_graph(seed);
    const auto results = [&](bool fuses) {
      std::vector<Tensor> given;
      // At times the first projection needs no gradient.
      for (const Tensor& input : graph.inputs())
        given.push_back(input.clone().requires_grad_(given.size() == 2 || seed % 3 != 0));
      const Tensor output = graph.trained(given, fuses)[0];
      const Tensor loss = (seed % 4 == 0 ? output : output.t().contiguous().cos()).sum();
      const Tensor slope = torch::autograd::grad({loss}, {given[2]}, {}, true, true)[0];
      loss.backward({}, true);
      std::vector all{output, given[2].grad().clone(), given[seed % 3 != 0 ? 1 : 2].grad()};
      if (!all.back().defined()) all.pop_back();
      if (slope.requires_grad()) slope.square().sum().backward();
      all.push_back(given[2].grad());
      return all;
    };
    const std::vector<Tensor> expected = results(false);
    const std::vector<Tensor> found = tuned([&] { return results(true); });
    fused += graph.called().find("trained_chain") != std::string::npos ? 1 : 0;
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) {
      const double scale = std::max(1.0, expected[i].abs().max().item<double>());
      ASSERT_TRUE(found[i].allclose(expected[i], 2e-4, 5e-5 * scale)) << i << graph.text();
    }
  }
  EXPECT_GT(fused, 60);
}

TEST(Trained, AChainIsFusedOnlyWhereItKeepsNoMoreAndItsInputsCannotChange) {
  const auto called = [](const std::string& kind) {
    WrittenGraph graph;
    const auto given = graph.input(torch::randn({3, 4}));
    const auto x = kind == "given" ? given : graph.add("aten::sin(", given, ')');
    const auto sum = kind == "keeps more" ? graph.add("aten::add.Tensor(", x, ", ",
                                                      graph.add("aten::cos(", x, ')'), ')')
                                          : x;
    const auto gate = graph.add(kind == "kink" ? "aten::relu(" : "aten::tanh(", sum, ')');
    graph.give(graph.add("aten::mul.Tensor(", gate, ", ", gate, ')'));
    if (kind == "returned") graph.give(x);
    if (kind == "written") graph.add("aten::zero_(", x, ')');
    return tuned([&] {
      graph.trained({graph.inputs()[0].requires_grad_()}, true)[0].sum().backward();
      return graph.called();
    });
  };
  EXPECT_EQ(called("plain"), "sin trained_chain");
  for (const char* kind : {"given", "kink", "keeps more", "returned", "written"})
    EXPECT_THAT(called(kind), HasSubstr(kind == std::string("kink") ? "relu" : "tanh")) << kind;
}

struct GivesNoGradient : torch::autograd::Function<GivesNoGradient> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x.clone();
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                      const std::vector<Tensor>& /*given*/) {
    return {Tensor()};
  }
};

TEST(Trained, NoGradientStaysNone) {
  WrittenGraph graph;
  const auto gate =
      graph.add("aten::tanh(", graph.add("aten::sin(", graph.input(torch::ones(3)), ')'), ')');
  graph.give(graph.add("aten::mul.Tensor(", gate, ", ", gate, ')'));
  const Tensor x = torch::ones(3, torch::requires_grad());
  GivesNoGradient::apply(tuned([&] { return graph.trained({x}, true)[0]; })).sum().backward();
  EXPECT_EQ(graph.called(), "sin trained_chain");
  EXPECT_FALSE(x.grad().defined());
}

TEST(Trained, GeluInItsTanhFormHasLibTorchsValuesStridesAndGradients) {
  const Tensor values =
      torch::cat({torch::randn(1000) * 4, torch::tensor({0., -30., 30., 1e4, -1e4})});
  for (const Tensor& layout : {values, values.view({5, -1}).t(), values.slice(0, 0, {}, 2),
                               values.as_strided({8, 16, 1, 1}, {16, 1, 16, 16})}) {
    const auto results = [&] {
      const Tensor x = layout.detach().requires_grad_();
      const Tensor y = torch::gelu(x, "tanh");
      return std::pair(y, torch::autograd::grad({y}, {x}, {x.detach().cos()})[0]);
    };
    const auto [y, slope] = tuned(results);
    EXPECT_TRUE(y.allclose(results().first, 1e-5, 1e-6));
    EXPECT_TRUE(slope.allclose(results().second, 1e-5, 5e-6));
    EXPECT_EQ(y.strides(), results().first.strides());
    EXPECT_EQ(same(y, results().first), !layout.is_non_overlapping_and_dense());
  }
}

}  // namespace
