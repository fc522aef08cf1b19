#include <thread>

#include <ATen/core/dispatch/Dispatcher.h>

#include "tests/support/support.h"
#include "torchrig/core/intercept.h"

namespace {

TEST(DebugMode, ScopesNestAndRestoreOnExceptions) {
  ASSERT_FALSE(rig::debug_mode());
  try {
    const rig::DebugEnabled on;
    {
      const rig::DebugDisabled off;
      EXPECT_FALSE(rig::debug_mode());
      const rig::DebugMode again(true);
      EXPECT_TRUE(rig::debug_mode());
    }
    EXPECT_TRUE(rig::debug_mode());
    throw std::runtime_error("leave");
  } catch (const std::runtime_error&) {
    EXPECT_FALSE(rig::debug_mode());
  }
  static_assert(!std::is_move_constructible_v<rig::DebugMode>);
}

TEST(Warnings, DeprecationIsGivenOnceForEachCallSite) {
  const Warnings warnings;
  for (int i = 0; i < 3; ++i) rig::rank_zero_deprecation("old()", "fresh()");
  rig::rank_zero_deprecation("old()", "fresh()");
  ASSERT_EQ(warnings.seen.size(), 2);
  EXPECT_THAT(warnings.seen[0], AllOf(HasSubstr("old() is deprecated"), HasSubstr("fresh()"),
                                      HasSubstr("core_test.cpp")));
}

TEST(Text, EscapingKeepsLettersAndDisarmsControls) {
  EXPECT_EQ(rig::detail::escape("gewicht.äö层"), "gewicht.äö层");
  EXPECT_EQ(rig::detail::escape("a\x1b[2J\n\xff\xc2\x9b"), "a\\x1b[2J\\n\\xff\\xc2\\x9b");
}

struct Recorder : rig::detail::Interceptor {
  void intercept(rig::detail::OperatorCall& call) override {
    names.push_back(call.schema().name());
    if (names.back() == refused) throw rig::Error("refused");
    call.proceed();
  }
  std::vector<std::string> names;
  std::string refused;
};

TEST(Interception, NestedScopesSeeOnlyOutermostOperatorsOfTheirThread) {
  const Tensor x = torch::ones({2, 2});
  Recorder outer;
  Recorder inner;
  {
    const rig::detail::InterceptScope first(outer);
    x.relu();
    const rig::detail::InterceptScope second(inner);
    torch::linear(x, x, x[0]);
    std::thread([&] { x.exp(); }).join();
  }
  x.sin();
  EXPECT_THAT(outer.names, ElementsAre("aten::relu", "aten::select", "aten::linear"));
  EXPECT_THAT(inner.names, ElementsAre("aten::select", "aten::linear"));
}

TEST(Interception, AnExceptionLeavesBackwardWithItsType) {
  const Tensor loss = torch::ones(2).requires_grad_().sin().sum();
  Recorder recorder;
  recorder.refused = "aten::cos";
  const rig::detail::InterceptScope scope(recorder);
  EXPECT_EQ(error_of([&] { loss.backward(); }), "refused");
}

TEST(Errors, HaveAKindThatCodeCanTest) {
  using enum rig::Error::Kind;
  const TempFolder folder;
  const auto net = make_mlp(0);
  std::ofstream(folder / "text.pt") << "no weights";
  std::ofstream(folder / "plan.json") << R"({"format": "torchrig.plan", "version": 99})";
  EXPECT_EQ(kind_thrown_by([&] { return rig::load(net, folder / "missing.pt"); }), System);
  EXPECT_EQ(kind_thrown_by([&] { return rig::load(net, folder / "text.pt"); }), File);
  EXPECT_EQ(kind_thrown_by([&] { return rig::LoadPlan::load(folder / "plan.json"); }), NewerFormat);
  EXPECT_EQ(kind_thrown_by([&] { return rig::Ema(net, 2); }), Usage);
  rig::ModelPool pool({.capacity_bytes = 512});
  EXPECT_EQ(kind_thrown_by([&] { return pool.add(make_mlp(0, 64)); }), Capacity);
}

}  // namespace
