// Which operators a compiled graph calls, and the kernels past the sizes of their blocks.

#include "tests/cpu/tuned.h"
#include "tests/inference/written_graph.h"
#include "torchrig/inference/quantization.h"

namespace {

using Name = WrittenGraph::Name;

WrittenGraph residual_block(int64_t channels, int64_t side) {
  WrittenGraph g;
  const Name x = g.input(torch::randn({2, channels, side, side + 1}));
  Name y = g.add("aten::conv2d(", x, ", ", g.weight({channels, channels, 3, 3}),
                 ", None, [1, 1], [1, 1])");
  y = g.add("aten::batch_norm(", y, ", None, None, ", g.weight({channels}), ", ",
            g.input(torch::rand(channels) + 1, true), ", False, 0.1, 0.001, True)");
  g.give(g.add("aten::relu_(", g.add("aten::add_.Tensor(", y, ", ", x, ')'), ')'));
  return g;
}

TEST(Compiled, AResidualBlockIsOneOperatorAndKeepsTheCallersLayout) {
  WrittenGraph g = residual_block(70, 41);
  EXPECT_TRUE(g.compiles_to_the_same());
  EXPECT_EQ(g.called(), "fused_convolution permute contiguous permute");
  g.inputs()[0] = g.inputs()[0].contiguous(at::MemoryFormat::ChannelsLast);
  EXPECT_TRUE(g.compiled()[0].is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_EQ(g.called(), "fused_convolution");
  g.compiled({"make_out_of_place"});
  EXPECT_EQ(g.called(), "fused_convolution add_ relu_");
}

TEST(Compiled, ASliceAndAnOutputOfFreeSizesKeepTheirOrder) {
  rig::detail::ParsedGraph parsed = rig::detail::parse_graph(R"(
    graph(%x: float32[2, 3, n], %w: float32[4, 3, 100] persistent) {
      %y: float32[2, 4, n // 100] = aten::conv1d(%x, %w, None, [100])
      %z: float32[2, 3, n // 100]{4 * (n // 100), n // 100, 1} = aten::slice.Tensor(%y, 1, 0, 3)
      return %y, %z
    })");
  const rig::detail::CompiledProgram program(parsed.graph, parsed.values,
                                             std::make_shared<rig::detail::Layers>(), {false}, {});
  EXPECT_TRUE(program.graph().nodes[0].calls("torchrig::fused_convolution"));
  for (const c10::IValue& output :
       program.run({torch::randn({2, 3, 500}), torch::randn({4, 3, 100})}))
    EXPECT_EQ(output.toTensor().stride(2), 1);
}

TEST(Compiled, AnInfinitySpreadsNoFurtherThanAConvolutionsWindow) {
  WrittenGraph g = residual_block(32, 16);
  g.inputs()[0][1][3][5][5] = INFINITY;
  EXPECT_TRUE(g.compiles_to_the_same());
}

TEST(Compiled, NothingMovesPastAWrite) {
  WrittenGraph g;
  const Name x = g.input(torch::randn({3, 8}));
  const Name y = g.add("aten::linear(", x, ", ", g.weight({8, 8}), ')');
  g.add("aten::zero_(", x, ')');
  g.give(g.add("aten::relu(", y, ')'));
  g.give(g.add("aten::linear(", x, ", ", g.weight({8, 8}), ')'));
  EXPECT_TRUE(g.compiles_to_the_same());
  EXPECT_EQ(g.called(), "fused_linear zero_ fused_chain fused_linear");
}

TEST(Compiled, AGraphThatReadsStridesKeepsThem) {
  WrittenGraph g;
  const Name y = g.add("aten::conv2d(", g.input(torch::randn({1, 4, 5, 5})), ", ",
                       g.weight({6, 4, 1, 1}), ')');
  g.give(g.add("aten::as_strided(", y, ", [7], [3])"));
  EXPECT_TRUE(g.compiles_to_the_same());
  EXPECT_EQ(g.called(), "conv2d as_strided");
}

TEST(Compiled, WhatAKernelCannotTakeRunsNodeByNode) {
  WrittenGraph g;
  const Name x = g.input(torch::randn({3, 8}));
  g.give(g.add("aten::tanh(", g.add("aten::linear(", x, ", ", g.weight({5, 8}), ')'), ')'));
  g.inputs()[0] = torch::randn({0, 8});
  EXPECT_THAT(g.compiled()[0].sizes().vec(), ElementsAre(0, 5));
  EXPECT_EQ(g.called(), "fused_linear linear tanh");
  g.inputs()[0] = torch::randn({3, 9});
  EXPECT_THAT([&] { g.compiled(); },
              testing::ThrowsMessage<c10::Error>(HasSubstr("cannot be multiplied")));
}

TEST(Compiled, RmsNormAsItIsWrittenIsOneOperator) {
  WrittenGraph g;
  const Name x = g.input(torch::randn({3, 5, 37}));
  Name y = g.add("aten::mean.dim(", g.add("aten::pow.Tensor_Scalar(", x, ", 2)"), ", [-1], True)");
  y = g.add("aten::rsqrt(", g.add("aten::add.Scalar(", y, ", 0.01)"), ')');
  g.give(g.add("aten::mul.Tensor(", g.weight({37}), ", ",
               g.add("aten::mul.Tensor(", x, ", ", y, ')'), ')'));
  EXPECT_TRUE(g.compiles_to_the_same());
  EXPECT_EQ(g.called(), "fused_norm");
}

TEST(Compiled, ActivationsAreRightAtTheirExtremes) {
  for (const char* name : {"gelu", "silu", "sigmoid", "tanh", "elu", "relu", "hardswish"}) {
    WrittenGraph g;
    const Tensor far =
        torch::tensor({-1e30F, -100.F, -88.5F, -1e-20F, 1e-20F, 88.5F, 100.F, 1e30F, NAN});
    g.give(g.add("aten::", name, '(', g.input(torch::cat({torch::linspace(-12, 12, 1001), far})),
                 ')'));
    EXPECT_TRUE(g.compiled()[0].allclose(g.interpreted()[0], 2e-6, 2e-6, true)) << name;
  }
}

TEST(Compiled, LargeLayersAreCutIntoBlocks) {
  const Threads threads(2);
  for (const int64_t rows : {3, 17, 150, 601}) {
    WrittenGraph g;
    const Name x = g.input(torch::randn({rows, 1601}));
    g.give(g.add("aten::gelu(", g.add("aten::linear(", x, ", ", g.weight({403, 1601}), ')'), ')'));
    g.give(g.add("aten::mm(", x, ", ", g.input(torch::randn({1601, 77}) / 40, true), ')'));
    EXPECT_TRUE(g.compiles_to_the_same()) << rows;
  }
  for (const int64_t side : {5, 31}) {
    WrittenGraph g;
    const Name x = g.input(torch::randn({1, 200, side, side}));
    g.give(g.add("aten::conv2d(", x, ", ", g.weight({90, 200, 3, 3}), ", None, [2, 2], [1, 1])"));
    g.give(g.add("aten::conv1d(", g.add("aten::flatten.using_ints(", x, ", 2)"), ", ",
                 g.weight({30, 200, 5}), ')'));
    EXPECT_TRUE(g.compiles_to_the_same()) << side;
  }
  for (const char* is_causal : {"False", "True"}) {
    WrittenGraph g;
    const auto heads = [&](int64_t length) { return g.input(torch::randn({1, 3, length, 24})); };
    g.give(g.add("aten::scaled_dot_product_attention(", heads(301), ", ", heads(530), ", ",
                 heads(530), ", None, 0.0, ", is_causal, ')'));
    EXPECT_TRUE(g.compiles_to_the_same());
    EXPECT_THAT(g.called(), testing::Not(HasSubstr("scaled_dot")));
  }
}

WrittenGraph int8_layer(const Tensor& x, const Tensor& weight) {
  WrittenGraph g;
  const auto [values, scales] = rig::detail::quantize_blocks(weight, "");
  const Name input = g.input(x);
  const Name stored = g.input(values, true);
  g.give(g.add("aten::linear(", input, ", ",
               g.add("torchrig::dequantize_blocks(", stored, ", ", g.input(scales, true), ')'),
               ')'));
  return g;
}

TEST(Int8, ARowHasTheSameBitsInAnyBatchAndLittleError) {
  torch::manual_seed(0);
  for (const int64_t depth : {9, 64, 300}) {
    const Tensor weight = torch::randn({75, depth});
    Tensor x = torch::randn({301, depth}) * torch::randn({301, 1}).mul(5).exp();
    x[2][depth - 1] = INFINITY;
    x[3] = 0;
    x.select(1, 5).slice(0, 0, 301, 3).mul_(40);
    WrittenGraph g = int8_layer(x, weight);
    const Tensor all = g.compiled()[0];
    EXPECT_EQ(g.called(), "fused_linear");
    EXPECT_FALSE(all[2].isfinite().any().item<bool>());
    const Tensor exact = x.mm(weight.t()).slice(0, 4);
    EXPECT_LT(((all.slice(0, 4) - exact).norm(2, 1) / exact.norm(2, 1)).max().item<float>(), 0.02);
    for (const int64_t rows : {1, 2, 4, 7, 16, 41}) {
      g.inputs()[0] = x.slice(0, 0, rows);
      EXPECT_TRUE(g.compiled()[0].allclose(all.slice(0, 0, rows), 0, 0, true))
          << rows << ' ' << depth;
    }
  }
}

TEST(Int8, AnOutlierLeavesItsNeighboursTheirDigits) {
  torch::manual_seed(0);
  Tensor weight = torch::randn({40, 320}).sign();
  weight.select(1, 70) = 0;
  for (const int64_t rows : {1, 21}) {
    Tensor x = torch::randn({rows, 320});
    x.select(1, 70) = 100;
    const Tensor exact = x.mm(weight.t());
    EXPECT_LT(((int8_layer(x, weight).compiled()[0] - exact).norm() / exact.norm()).item<float>(),
              0.02);
  }
}

TEST(Int8, TheLargestProductsDoNotSaturate) {
  for (const int64_t rows : {1, 16}) {
    WrittenGraph g = int8_layer(torch::ones({rows, 64}), torch::ones({8, 64}));
    EXPECT_TRUE(close(g.compiled()[0], torch::full({rows, 8}, 64.0), 0.6));
  }
}

}  // namespace
