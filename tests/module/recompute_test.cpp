#include "tests/support/support.h"

namespace {

nn::Sequential make_noisy_block() {
  here::manual_seed(0);
  return here::placed(nn::Sequential(nn::Linear(8, 8), nn::BatchNorm1d(8), nn::Dropout(0.5),
                                     nn::Tanh(), nn::Linear(8, 8)));
}

// Runs `loss(net, call, x)` twice: with a `call` that recomputes, and with one that only calls.
template <typename Loss>
void expect_like_plain_calls(const Loss& loss, bool input_needs_gradient = true) {
  const auto run = [&](const auto& call) {
    auto net = make_noisy_block();
    const Tensor x = here::randn({6, 8}).requires_grad_(input_needs_gradient);
    const Tensor total = loss(net, call, x);
    const Tensor drawn_between = here::rand(1);
    total.backward();
    auto results = rig::state_dict(net);
    for (const auto& item : net->named_parameters())
      results.insert(item.key() + ".grad", item->grad());
    if (input_needs_gradient) results.insert("x.grad", x.grad());
    results.insert("draws", torch::cat({drawn_between, here::rand(1)}));
    return results;
  };
  const auto plain =
      run([](const auto& function, const auto&... inputs) { return function(inputs...); });
  for (const auto& item : run([](const auto& function, const auto&... inputs) {
         return rig::recompute(function, inputs...);
       })) {
    EXPECT_TRUE(same(*item, plain[item.key()])) << item.key();
  }
}

auto forward_of(const nn::Sequential& net) {
  return [net](const Tensor& x) { return net.ptr()->forward(x); };
}

TEST(Recompute, HasTheSameMasksAndMovesStatisticsOnceEvenIfNoInputNeedsAGradient) {
  for (const bool input_needs_gradient : {true, false}) {
    expect_like_plain_calls(
        [](auto& net, const auto& call, const Tensor& x) {
          return call(forward_of(net), call(forward_of(net), x)).sin().sum();
        },
        input_needs_gradient);
  }
}

TEST(Recompute, KeepsTheAutocastOfTheFirstRun) {
  const Warnings of_a_slow_precision;
  expect_like_plain_calls([](auto& net, const auto& call, const Tensor& x) {
    const rig::Autocast scope(rig::Precision::BFloat16);
    return call(forward_of(net), x).to(torch::kFloat).sin().sum();
  });
}

TEST(Recompute, TakesTuplesNumbersAndNesting) {
  expect_like_plain_calls([](auto& net, const auto& call, const Tensor& x) {
    const auto outer = [net, call](const std::tuple<Tensor, Tensor>& pair, double factor) {
      const Tensor h = call(forward_of(net), std::get<0>(pair).cos() * factor);
      return std::tuple(h.exp(), h * std::get<1>(pair), h.argmax());
    };
    const auto [first, second, unused] = call(outer, std::tuple(x, x.sin()), 0.5);
    return (first + second).sum();
  });
}

TEST(Recompute, TakesKeptStatisticsViewsOfWeightsAndViewsMadeInPlace) {
  Tensor statistic;
  const Tensor mask = here::ones(8);
  expect_like_plain_calls([&](auto& net, const auto& call, const Tensor& x) {
    const auto outer = [&, net, call](const Tensor& input) {
      statistic = input.softmax(-1).log().mean();
      const Tensor queries = net->parameters()[1].expand({6, 8});
      const Tensor h = call([](const Tensor& q, const Tensor& k) { return q * k; }, queries, input);
      return net.ptr()->forward(h) * mask.expand({6, 8}).unsqueeze_(0);
    };
    return call(outer, x).sin().sum();
  });
}

TEST(Recompute, ServesAutogradGradAndSecondDerivatives) {
  expect_like_plain_calls([](auto& net, const auto& call, const Tensor& x) {
    const Tensor y = call(forward_of(net), x).sin().sum();
    return y + torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0].square().sum();
  });
}

TEST(Recompute, TakesNativeAndScriptModules) {
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  auto script = make_script(0);
  auto script_reference = make_script(0);
  const Tensor x = here::randn({3, 8});
  (rig::recompute(net, x) * rig::recompute(script, x).toTensor()).sum().backward();
  (reference->forward(x) * script_reference({x}).toTensor()).sum().backward();
  EXPECT_TRUE(same(net->parameters()[0].grad(), reference->parameters()[0].grad()));
  EXPECT_TRUE(same(rig::parameters(script)[0].grad(), rig::parameters(script_reference)[0].grad()));
}

TEST(Recompute, KeepsNoActivationAndRunsOnceMore) {
  int runs = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const auto function = [&](const Tensor& x) {
    ++runs;
    const Tensor hidden = here::zeros(3).add_(x.exp());
    activations.push_back(hidden.storage().getWeakStorageImpl());
    return hidden.sin();
  };
  const Tensor x = here::ones(3).requires_grad_();
  const Tensor y = rig::recompute(function, x);
  EXPECT_TRUE(activations[0].expired());
  y.sum().backward({}, /*retain_graph=*/true);
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(activations[1].expired());
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(same(rig::recompute(function, x), y));
}

TEST(Recompute, RefusesASecondRunThatDiffers) {
  const Tensor x = here::ones(4).requires_grad_();
  int64_t length = 4;
  const Tensor y = rig::recompute([&](const Tensor& t) { return t.slice(0, 0, length).sin(); }, x);
  length = 3;
  EXPECT_THAT(error_of([&] { y.sum().backward(); }), HasSubstr("the same both times"));

  auto net = make_mlp(0);
  const Tensor z = rig::recompute(net, here::ones({1, 8}));
  net->parameters()[2].detach().add_(1);
  EXPECT_THAT(error_of([&] { z.sum().backward(); }), HasSubstr("before step()"));
}

}  // namespace
