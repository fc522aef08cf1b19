#include "tests/support/ranks.h"

namespace {

namespace optim = torch::optim;

struct Training {
  template <typename Stock, typename Options>
  Training(std::type_identity<Stock> /*kind*/, const Options& options,
           const rig::OptimizerOptions& wrapper)
      : stock(std::make_unique<Stock>(
            std::vector{net->parameters()[0], net->parameters()[1], unused}, options)),
        optimizer(*stock, wrapper) {
    const auto all = net->parameters();
    optimizer.add_param_group({{all.begin() + 2, all.end()},
                               std::make_unique<Options>(Options(options).weight_decay(0.1))});
  }

  Tensor step(int64_t index, bool clips) {
    here::manual_seed(index);
    optimizer.zero_grad();
    optimizer.scale_loss(model(own_rows(here::randn({12, 8}))).sin().mean()).backward();
    Tensor norm = clips ? optimizer.clip_grad_norm(0.05) : here::zeros({});
    optimizer.step();
    return norm;
  }

  nn::Sequential net = make_mlp(0, 401, 2);
  Tensor unused = here::ones(5).requires_grad_();
  rig::Ddp<nn::SequentialImpl> model = rig::make_ddp(net);
  std::unique_ptr<optim::Optimizer> stock;
  rig::Optimizer optimizer;
};

template <typename Stock, typename Options>
void expect_like_unsharded(const Options& options) {
  const std::type_identity<Stock> kind;
  Training plain(kind, options, {});
  Training sharded(kind, options, {.sharded = true});
  for (int64_t step = 0; step < 4; ++step)
    EXPECT_TRUE(close(sharded.step(step, step % 2 == 1), plain.step(step, step % 2 == 1)));
  EXPECT_TRUE(same_state(sharded.net, plain.net, 1e-5));
  EXPECT_TRUE(same_on_all_ranks(sharded.net->parameters()[2]));
  EXPECT_TRUE(same(sharded.unused, here::ones(5)));

  // Each goes on from the other's state.
  const c10::IValue state = sharded.optimizer.state_dict();
  sharded.optimizer.load_state_dict(plain.optimizer.state_dict());
  plain.optimizer.load_state_dict(state);
  sharded.step(9, false);
  plain.step(9, false);
  EXPECT_TRUE(same_state(sharded.net, plain.net, 1e-5));
}

TEST(ShardedStep, EqualsTheUnshardedStep) {
  expect_like_unsharded<optim::AdamW>(optim::AdamWOptions(1e-3).amsgrad(true).eps(1e-4));
  expect_like_unsharded<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  expect_like_unsharded<optim::Adagrad>(optim::AdagradOptions(0.01).initial_accumulator_value(0.1));
}

TEST(ShardedStep, KeepsOnlyItsShardOfTheState) {
  const rig::World world;
  Training run(std::type_identity<optim::AdamW>(), optim::AdamWOptions(), {.sharded = true});
  run.step(0, false);
  int64_t kept = 0;
  for (const auto& entry : run.stock->state())
    kept += dynamic_cast<optim::AdamWParamState&>(*entry.second).exp_avg().numel();
  EXPECT_LT(kept, (rig::count_parameters(run.net) / world.size()) + 300);
  EXPECT_EQ(world.all_reduce(here::tensor(kept)).item<int64_t>(), rig::count_parameters(run.net));
}

TEST(ShardedStep, EqualsTheUnshardedWhateverComesBetweenSteps) {
  const double off_centre = rig::World().rank() - ((rig::World().size() - 1) / 2.0);
  // b: backward, n: the same with NaN, c: clip, s: step, z and Z: the stock zero_grad() that keeps
  // and that drops the tensors, l: a new layout, h: gradients by hand.
  for (const std::string program : {"bcsZbcZbcs", "bcszbczbcs", "bsbs", "bcbcs", "bss", "bcsznczbs",
                                    "bslZbs", "bclbs", "bshs"}) {
    const auto train = [&](bool sharded) {
      here::manual_seed(0);
      auto net = here::placed(nn::Conv2d(3, 20, 2));
      const auto model = rig::make_ddp(net);
      optim::SGD sgd(net->parameters(), optim::SGDOptions(0.1).momentum(0.9));
      rig::Optimizer optimizer(sgd, {.sharded = sharded});
      for (const char action : program) {
        if (action == 'b' || action == 'n')
          (model(own_rows(here::randn({12, 3, 2, 2}))).sin().sum() * (action == 'n' ? NAN : 1))
              .backward();
        if (action == 'c') optimizer.clip_grad_norm(2);
        if (action == 's') optimizer.step();
        if (action == 'z' || action == 'Z') sgd.zero_grad(action == 'Z');
        if (action == 'l')
          net->weight.set_data(net->weight.detach().contiguous(torch::MemoryFormat::ChannelsLast));
        if (action != 'h') continue;
        for (const Tensor& p : net->parameters()) p.grad().normal_().add_(sharded ? off_centre : 0);
      }
      return net;
    };
    const auto plain = train(false);
    EXPECT_TRUE(same_state(train(true), plain, 1e-5)) << program;
  }
}

TEST(ShardedStep, RefusesAWriteBetweenClippingAndTheStep) {
  SKIP_ON_A_DEVICE("a device clips at once");
  Training run(std::type_identity<optim::SGD>(), optim::SGDOptions(0.1), {.sharded = true});
  run.model(here::ones({1, 8})).sum().backward();
  run.optimizer.clip_grad_norm(1e-3);
  run.net->parameters()[0].grad().add_(1);
  EXPECT_THAT(error_of([&] { run.optimizer.step(); }), HasSubstr("Write before clipping"));
}

TEST(Accumulation, EqualsOnePassOverAllParts) {
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  const auto model = rig::make_ddp(net);
  optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd, {.precision = rig::Precision::Float32});
  const Tensor x = here::randn({12, 3, 8});
  const auto loss_of = [&](const Tensor& part) { return model(part).sin().sum(); };
  const Tensor loss = rig::accumulate_gradients(model, optimizer, own_rows(x).unbind(1), loss_of);
  const Tensor terms = reference->forward(x).sin() / 3;
  terms.sum().backward();
  expect_mean_gradients(net, reference);
  EXPECT_TRUE(close(loss, own_rows(terms).sum(), 1e-4));
  EXPECT_FALSE(loss.requires_grad());
  EXPECT_THROW(rig::accumulate_gradients(model, optimizer, std::vector<Tensor>(), loss_of),
               rig::Error);
}

TEST(LossScale, AnOverflowOnOneRankSkipsTheStepOnAll) {
  for (const bool sharded : {false, true}) {
    Training run(std::type_identity<optim::SGD>(), optim::SGDOptions(0.1),
                 {.precision = rig::Precision::Float16, .sharded = sharded});
    run.optimizer.scale_loss(run.model(here::ones({1, 8})).sum()).backward();
    if (rig::World().rank() == 1) run.net->parameters()[1].grad()[0] = INFINITY;
    run.optimizer.step();
    EXPECT_TRUE(run.optimizer.step_was_skipped());
    EXPECT_EQ(run.optimizer.loss_scale(), 32768);
    EXPECT_TRUE(same_state(run.net, make_mlp(0, 401, 2)));
    run.step(0, true);
    EXPECT_FALSE(run.optimizer.step_was_skipped());
  }
}

}  // namespace
