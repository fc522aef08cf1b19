// Sizes, the text form, the analyses and the passes, each on a few lines of text.

#include "tests/exported/fuzzer.h"
#include "torchrig/graph/aliases.h"
#include "torchrig/graph/effects.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/passes.h"
#include "torchrig/graph/regions.h"

namespace {

using rig::detail::parse_graph;
using rig::detail::ParsedGraph;
using rig::detail::Size;

TEST(Size, IsEqualInAnySpelling) {
  const Size derived = Size::parse("Add(Mul(Integer(4), Symbol('k', integer=True)), Integer(-3))");
  EXPECT_EQ(derived, Size::parse("1 + 4*(k - 1)"));
  EXPECT_EQ(derived.text(), "4 * k - 3");
  EXPECT_EQ(Size::parse("(6*a*b + 2*b) // (2*b)"), Size::parse("3*a + 1"));
  EXPECT_EQ(Size::parse("Max(b, a) // 2").text(), "floordiv(max(a, b), 2)");
  EXPECT_EQ(Size::parse("Max(a, b)*c // a").with({{"b", Size::symbol("a")}}), Size::symbol("c"));
  EXPECT_FALSE(Size::parse("2*a + 1").over(Size::symbol("a")));
}

TEST(Size, IsUnknownPastItsLimitsAndThenEqualsNothing) {
  for (const char* text : {"nonsense(", "2**8 * 2**8 * 9223372036854775807", "(a+b+c+d+e+f)**8"}) {
    const Size size = Size::parse(text);
    EXPECT_TRUE(size.is_unknown()) << text;
    EXPECT_NE(size, Size::parse(text));
    EXPECT_TRUE(size.depends_on(Size::symbol("z")));
  }
}

TEST(GraphText, IsPrintedAsItWasParsed) {
  const std::string text = R"(graph(%x: float32[s0, 4], %w: float32[2, 4] persistent) {
  %y: float32[s0, 2] = aten::linear(%x, %w) in "blocks.0"
  %z: float32[s0, 2] = aten::dropout(%y, 0.5, by_mode(True, False)) in_eval %y
  %n: int(s0) = aten::sym_size.int(%x, 0)
  %m: int(2 * s0) = mul(%n, 2)
  %e: int64[2 * s0] = aten::zeros([%m], int64, None, device)
  %t: float32[2, s0]{1, 2} = aten::t(%z)
  [%a: float32[1, s0]{1, 2}, %b: tensor] = aten::split.Tensor(%t, 1)
  %c: tensor = grad_mode(False, %a) graph(%p: tensor) {
    %q: tensor, _ = aten::max.dim(%p, -1)
    return %q
  }
  return %c, %n, -inf
}
)";
  EXPECT_EQ(parse_graph(text).text(), text);
}

TEST(GraphText, OfAProgramFromPythonParsesAgain) {
  const auto net = rig::load_exported(stored_program());
  const std::string text = net->method("forward").graph();
  EXPECT_THAT(text, HasSubstr("%p_blocks_0_fc_weight: float32[8, 8] persistent"));
  EXPECT_EQ(parse_graph(text).text(), text);
}

TEST(GraphText, ThatIsNoGraphIsRefusedWithItsPlace) {
  const auto with = [](const std::string& line) {
    return [=] { parse_graph("graph(%x: tensor) {\n" + line + "\nreturn %x\n}"); };
  };
  const auto says = [](const char* part) {
    return testing::ThrowsMessage<rig::Error>(HasSubstr(part));
  };
  EXPECT_THAT(with("%y: tensor = aten::relu(%z)"), says("Line 2 of the graph needs a value"));
  EXPECT_THAT(with("%y: tensor = aten::relu(%x, 1)"), says("the arguments of aten::relu"));
  EXPECT_THAT(with("%y: tensor = aten::relu(%y)"), says("reads a value before"));
  EXPECT_THAT(with("%y: tensor, _ = aten::relu(%x)"), says("do not fit"));
  EXPECT_THAT(with("%y: tensor = cond(True, %x)"), says("do not fit"));
}

// Whether a write to `line`'s result %y may reach %x, and %w.
std::vector<bool> written_through(const std::string& line) {
  const ParsedGraph parsed = parse_graph("graph(%x: float32[4, 4], %w: float32[4, 4]) {\n" + line +
                                         "\n%z: tensor = aten::zero_(%y)\nreturn\n}");
  return written_inputs(parsed.graph, parsed.values);
}

TEST(Aliases, FollowViewsAndAssumeTheWorstOfUnknownComposites) {
  using testing::ElementsAre;
  EXPECT_THAT(written_through("%y: tensor = aten::linear(%x, %w)"), ElementsAre(false, false));
  EXPECT_THAT(written_through("%y: tensor = aten::view_as(%x, %w)"), ElementsAre(true, false));
  EXPECT_THAT(written_through("%y: tensor = aten::dropout(%w, 0.5, True)"),
              ElementsAre(false, true));
  EXPECT_THAT(written_through("%y: tensor = aten::kron(%x, %w)"), ElementsAre(true, true));
  EXPECT_THAT(written_through("%y: int64[4, 4] = aten::to.dtype(%x, int64)"),
              ElementsAre(false, false));
  EXPECT_THAT(written_through("%y: float16[4, 4] = aten::to.dtype(%x, float16)"),
              ElementsAre(true, false));
  EXPECT_THAT(written_through("[%y: tensor] = aten::unsafe_split.Tensor(%x, 4)"),
              ElementsAre(true, false));
  EXPECT_THAT(
      written_through("%y: tensor = grad_mode(False, %x, %w) graph(%a: tensor, %b: tensor) {\n"
                      "return %b\n}"),
      ElementsAre(false, true));
}

TEST(Passes, FixingTheModeShowsThatBatchNormWritesOnlyInTraining) {
  for (const bool training : {false, true}) {
    ParsedGraph parsed =
        parse_graph(R"(graph(%x: tensor, %mean: tensor, %var: tensor, %count: tensor) {
      %c: tensor = aten::add_.Tensor(%count, 1) in_eval %count
      %y: tensor = aten::batch_norm(%x, None, None, %mean, %var, by_mode(True, False), 0.1, 0.1, True)
      return %y
    })");
    fix_modes(parsed.graph, {training});
    EXPECT_THAT(written_inputs(parsed.graph, parsed.values),
                testing::ElementsAre(false, training, training, training));
  }
}

TEST(Passes, LeaveIdentitiesAndViewsThatAreWrittenTo) {
  ParsedGraph parsed = parse_graph(R"(graph(%x: tensor, %y: tensor) {
    %a: tensor = aten::alias(%x)
    %b: tensor = aten::view(%a, [-1])
    %c: tensor = aten::view(%y, [-1])
    %d: tensor = aten::relu_(%c)
    %unused: tensor = aten::sin(%b)
    %drawn: tensor = aten::rand_like(%b)
    return %b
  })");
  EXPECT_TRUE(depends_on_strides(parsed.graph, parsed.values));
  remove_identities(parsed.graph, parsed.values);
  relax_views(parsed.graph, parsed.values);
  eliminate_dead_code(parsed.graph);
  EXPECT_EQ(parsed.text(), R"(graph(%x: tensor, %y: tensor) {
  %b: tensor = aten::reshape(%x, [-1])
  %c: tensor = aten::view(%y, [-1])
  %d: tensor = aten::relu_(%c)
  %drawn: tensor = aten::rand_like(%b)
  return %b
}
)");
}

TEST(Passes, FoldWhatIsSmallAndNeitherEscapesNorIsWritten) {
  ParsedGraph parsed = parse_graph(R"(graph(%x: float32[4], %k: float32[4] persistent) {
    %a: float32[4] = aten::cos(%k)
    %b: float32[4] = aten::sin(%a)
    %large: float32[4000, 4000] = aten::ones([4000, 4000])
    %c: float32[4] = aten::mul.Tensor(%x, %a)
    return %b, %c, %large
  })");
  const rig::detail::Graph folded = split_off_constants(parsed.graph, {1}, parsed.values, true);
  EXPECT_EQ(print_graph(folded, parsed.values, parsed.layers), R"(graph(%k: float32[4] persistent) {
  %a: float32[4] = aten::cos(%k)
  return %a
}
)");
  EXPECT_EQ(parsed.graph.nodes.size(), 3);
  EXPECT_THAT(order_of_use(parsed.graph), testing::ElementsAre(1, 0));
}

TEST(Passes, PutACheckpointedBlockIntoAGraphOfItsOwn) {
  ParsedGraph parsed = parse_graph(R"(graph(%x: tensor, %w: tensor persistent) {
    %a: tensor = aten::mm(%x, %w) checkpoint 1
    %b: tensor = aten::relu(%a) checkpoint 1
    return %b
  })");
  add_recomputation(parsed.graph, {false}, parsed.values);
  EXPECT_THAT(parsed.text(), HasSubstr("%b: tensor = recompute(%w, %x) kept 1 graph("));
}

TEST(Passes, EachHasASwitch) {
  const auto graph_without = [](const std::vector<std::string>& passes) {
    return rig::load_exported(stored_program(), {.disabled_passes = passes})
        ->method("forward")
        .graph();
  };
  EXPECT_NE(graph_without({"fold_constants"}), graph_without({}));
  EXPECT_THAT([&] { graph_without({"fold"}); },
              testing::ThrowsMessage<rig::Error>(HasSubstr("Choose from remove_identities")));
}

}  // namespace
