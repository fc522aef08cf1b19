// See Note [Real tokens].

#include "tests/inference/written_graph.h"

namespace {

// Attention, a layer, and the highest of each text's real tokens.
constexpr const char* kMaxPooledGraph = R"(
  graph(%x: float32[b, n, 8], %attention_mask: bool[b, n], %w: float32[8, 8] persistent) {
    %y: float32[b, n, 8] = aten::linear(%x, %w)
    %heads: float32[b, 1, n, 8] = aten::unsqueeze(%y, 1)
    %keys: bool[b, 1, n] = aten::unsqueeze(%attention_mask, 1)
    %seen: bool[b, 1, 1, n] = aten::unsqueeze(%keys, 1)
    %a: float32[b, 1, n, 8] = aten::scaled_dot_product_attention(%heads, %heads, %heads, %seen)
    %joined: float32[b, n, 8] = aten::squeeze.dim(%a, 1)
    %z: float32[b, n, 8] = aten::linear(%joined, %w)
    %sum: float32[b, n, 8] = aten::add.Tensor(%z, %x)
    %real: bool[b, n, 1] = aten::unsqueeze(%attention_mask, 2)
    %low: float32[b, n, 8] = aten::where.ScalarOther(%real, %sum, -1000.0)
    %lower: float32[b, n, 8] = aten::neg(%low)
    %most: float32[b, 8] = aten::amin(%lower, [1])
    return %most
  })";

struct LinearRows : rig::detail::Interceptor {
  void intercept(rig::detail::OperatorCall& call) override {
    if (call.schema().name() == "torchrig::fused_linear")
      rows.push_back(call.arguments()[0].toTensor().numel() / 8);
    call.proceed();
  }
  std::vector<int64_t> rows;
};

TEST(CompiledWithRealTokens, LayersSeeNoPaddingAndEachTextGetsItsOwnAnswer) {
  rig::detail::fused_node("fused_linear");
  const rig::detail::ParsedGraph parsed = rig::detail::parse_graph(kMaxPooledGraph);
  const rig::detail::CompiledProgram program(parsed.graph, parsed.values,
                                             std::make_shared<rig::detail::Layers>(), {false}, {});
  // Past one block of queries, and one of keys.
  const std::vector<int64_t> lengths{1, 300, 17, 257, 97};
  const Tensor x = torch::randn({5, 300, 8});
  const Tensor mask = torch::arange(300) < torch::tensor(lengths).unsqueeze(1);
  const Tensor weight = torch::randn({8, 8}) / 3;

  LinearRows seen;
  const Tensor together = [&] {
    const rig::detail::RealTokens tokens(lengths);
    const rig::detail::InterceptScope scope(seen);
    return program.run({x, mask, weight})[0].toTensor();
  }();
  EXPECT_THAT(seen.rows, testing::ElementsAre(672, 672));
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    const auto own = [&](const Tensor& all) {
      return all.slice(0, i, i + 1).slice(1, 0, lengths[i]);
    };
    const Tensor alone = program.run({own(x), own(mask), weight})[0].toTensor();
    EXPECT_TRUE(together[i].allclose(alone[0], 1e-4, 1e-5)) << i;
  }
}

}  // namespace
