#include "tests/support/ranks.h"

namespace {

// Its middle weight is large enough for direct gradients, and for several rounds of shared memory.
struct Clipped {
  explicit Clipped(bool sharded = false) : optimizer(sgd, {.sharded = sharded}) {}

  void backward(int64_t seed) {
    here::manual_seed(seed);
    optimizer.zero_grad();
    rig::accumulate_gradients(model, optimizer, here::randn({2, 48, 8}).unbind(),
                              [&](const Tensor& x) { return model(own_rows(x)).sin().mean(); });
  }

  Tensor exact_norm() const {
    Tensor sum = here::zeros({}, torch::kDouble);
    for (const Tensor& p : net->parameters()) sum += p.grad().to(torch::kDouble).square().sum();
    return sum.sqrt().to(torch::kFloat);
  }

  nn::Sequential net = make_mlp(0, 601, 2);
  rig::Ddp<nn::SequentialImpl> model = rig::make_ddp(net);
  torch::optim::SGD sgd{net->parameters(), 0.1};
  rig::Optimizer optimizer;
};

TEST(Clipping, HasTheSameBitsWhetherOrNotTheReductionTookTheNorm) {
  Clipped run;
  std::vector<Tensor> norms;
  for (int pass = 0; pass < 3; ++pass) {
    run.backward(1);
    // This rank alone must then take one norm anew.
    if (pass == 2 && rig::World().rank() == 0) run.net->parameters()[2].grad().data_ptr<float>();
    norms.push_back(run.optimizer.clip_grad_norm(1e9));
    EXPECT_TRUE(same(norms.back(), norms.front()));
    EXPECT_TRUE(same_on_all_ranks(norms.back()));
  }
  EXPECT_TRUE(close(norms[0], run.exact_norm()));

  const nn::Sequential reference = make_mlp(0, 601, 2);
  here::manual_seed(1);
  (reference.ptr()->forward(here::randn({2, 48, 8})).sin().mean() * rig::World().size()).backward();
  expect_mean_gradients(run.net, reference);
}

TEST(Clipping, SeesEveryKindOfWriteToAGradientAfterBackward) {
  SKIP_ON_A_DEVICE("it writes through pointers");
  Clipped run;
  const Tensor weight = run.net->parameters()[2];
  const std::vector<std::function<void()>> writes{
      [] {},
      [&] { weight.grad().mul_(50); },
      [&] { weight.grad().data().mul_(50); },
      [&] { weight.grad().data_ptr<float>()[1000] = 50; },
      [&] { weight.mutable_grad() = weight.grad() * 50; },
      [&] { weight.grad().set_data(weight.grad() * 50); }};
  for (const auto& write : writes) {
    run.backward(2);
    write();
    const Tensor norm = run.optimizer.clip_grad_norm(0.01);
    EXPECT_TRUE(close(run.exact_norm(), here::tensor(0.01F), 1e-6));
    EXPECT_TRUE(close(run.optimizer.clip_grad_norm(1), here::tensor(0.01F), 1e-6));
    EXPECT_GT(norm.item<float>(), 0.01);
  }
}

TEST(Clipping, SeesAWriteThroughAPointerThatIsOlderThanTheStep) {
  SKIP_ON_A_DEVICE("it writes through pointers");
  Clipped run;
  run.backward(2);
  float* const kept = run.net->parameters()[2].grad().data_ptr<float>();
  run.optimizer.clip_grad_norm(1);
  run.optimizer.zero_grad(/*set_to_none=*/false);
  run.model(here::ones({2, 8})).sum().backward();
  // A network's buckets move the gradient elsewhere.
  if (kept != run.net->parameters()[2].grad().const_data_ptr<float>()) return;
  kept[1000] = 5000;
  EXPECT_GE(run.optimizer.clip_grad_norm(1).item<float>(), 5000);
}

TEST(Clipping, TwiceOrThenByValueIsTheSameWhenSharded) {
  Clipped plain;
  Clipped sharded(true);
  std::vector<Tensor> second_norms;
  for (Clipped* run : {&plain, &sharded}) {
    run->backward(3);
    run->optimizer.clip_grad_norm(0.1);
    second_norms.push_back(run->optimizer.clip_grad_norm(0.05));
    run->optimizer.clip_grad_value(1e-3);
    run->optimizer.step();
    // A factor that no step used must not reach the next.
    run->backward(4);
    run->optimizer.clip_grad_norm(1e-3);
    run->backward(5);
    run->optimizer.step();
  }
  EXPECT_TRUE(close(second_norms[1], second_norms[0]));
  EXPECT_TRUE(same_state(sharded.net, plain.net, 1e-6));
}

}  // namespace
