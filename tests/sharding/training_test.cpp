// A fully sharded model trains as a replicated one does.

#include "tests/parallel/rerun.h"
#include "tests/sharding/sharded.h"

namespace {

nn::Sequential make_uneven_mlp() {
  return make_mlp(0, 37, 3);
}

nn::Sequential make_normed_cnn() {
  here::manual_seed(0);
  nn::Sequential net(nn::Unflatten(1, std::vector<int64_t>{2, 2, 2}),
                     nn::Conv2d(nn::Conv2dOptions(2, 9, 2).padding(1).bias(false)),
                     nn::BatchNorm2d(9), nn::Tanh(), nn::Dropout(0.2), nn::Flatten(),
                     nn::Linear(81, 5), nn::LayerNorm(std::vector<int64_t>{5}));
  const Tensor kernel = net->parameters()[0];
  kernel.set_data(kernel.detach().contiguous(at::MemoryFormat::ChannelsLast));
  return here::placed(net);
}

TEST(FullySharded, TrainsAsDdpDoesWhateverTheBlocks) {
  expect_like_ddp(make_uneven_mlp);
  expect_like_ddp(make_uneven_mlp, {}, {});
  expect_like_ddp(make_uneven_mlp, {}, {.blocks = {"2", "6"}, .share_memory = false});
}

TEST(FullySharded, TakesLargeWeightsWhoseGradientsAreAddedInPlace) {
  // LibTorch's norm of two million values is off by a part in ten thousand.
  expect_like_ddp([] { return make_mlp(0, 1499, 2); }, {}, {.block_bytes = 1 << 20}, 3e-4);
}

TEST(FullySharded, TakesAHeadWhoseLossComesInChunks) {
  expect_like_ddp(layers_with([](Layers& net, const Tensor& x) {
    return rig::linear_cross_entropy(net.through(0, x), net.all[1]->weight, x.argmax(1),
                                     {.bias = net.all[1]->bias, .chunk_rows = 2});
  }));
}

TEST(FullySharded, SynchronisesBatchNormAndKeepsLayouts) {
  expect_like_ddp(make_normed_cnn);
}

TEST(FullySharded, StartsFromRankZerosWeightsAndBuffers) {
  auto net = make_mlp(rig::World().rank());
  const Tensor buffer = net->register_buffer("mark", here::full(2, rig::World().rank()));
  const auto model = rig::fully_shard(net, kSmallBlocks);
  auto expected = make_mlp(0);
  expected->register_buffer("mark", here::full(2, 0));
  EXPECT_TRUE(same_whole_state(net, expected));
  buffer.add_(1 + rig::World().rank());
  model(rows_of_step(0)).sum().backward();
  EXPECT_TRUE(same(buffer, here::full(2, 1)));
}

TEST(FullySharded, TakesTiedFrozenUnusedAndTwiceUsedWeights) {
  expect_like_ddp([] {
    auto net = std::make_shared<Layers>([](Layers& own, const Tensor& x) {
      return own.through(0, own.through(2, own.through(1, own.through(0, x))));
    });
    rig::tie(net, "c.weight", "b.weight");
    net->all[1]->bias.requires_grad_(false);
    net->all[0]->weight.requires_grad_(false);
    return net;
  });
}

TEST(FullySharded, TakesTensorsThatOnlyShareMemory) {
  struct Pair : nn::Module {
    Tensor forward(const Tensor& x) { return x.matmul(first).tanh().matmul(second.t()); }
    Tensor first = register_parameter("first", here::randn({8, 8}));
    Tensor second = register_parameter("second", here::randn({8, 8}));
  };
  for (const bool by_tie : {true, false}) {
    expect_like_ddp([&] {
      here::manual_seed(0);
      auto net = std::make_shared<Pair>();
      by_tie ? rig::tie(net, "second", "first") : net->second.set_data(net->first);
      return net;
    });
  }
}

TEST(FullySharded, TakesOperatorsWithSeveralBlocksAndViewsOfWeights) {
  expect_like_ddp(layers_with([](Layers& own, const Tensor& x) {
    const Tensor joined = torch::cat({own.all[0]->weight, own.all[2]->weight.t()});
    const Tensor product = own.all[1]->weight.mm(own.all[3]->weight);
    return x.mm(product).mm(joined.t()) + own.all[1]->bias[3];
  }));
}

TEST(FullySharded, TakesRecurrentLayersAndSparseGradients) {
  SKIP_ON_A_DEVICE("the simulated device has neither");
  struct Tagger : nn::Module {
    Tensor forward(const Tensor& x) {
      return std::get<0>(lstm(embed(x.mul(3).abs().to(torch::kLong).clamp_max(9))));
    }
    nn::Embedding embed = register_module("embed", nn::Embedding(10, 6));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(6, 7).num_layers(2)));
  };
  const auto make = [](bool sparse) {
    here::manual_seed(0);
    auto net = std::make_shared<Tagger>();
    net->embed->options.sparse(sparse);
    return net;
  };
  auto replicated = replicated_trainee(make(false));
  auto sharded = sharded_trainee(make(true));
  for (int64_t step = 0; step < 2; ++step)
    EXPECT_TRUE(close(sharded.step(step), replicated.step(step)));
  EXPECT_TRUE(same_whole_state(sharded.net, replicated.net, 1e-5));
}

TEST(FullySharded, TakesTorchScript) {
  const auto train = [](const torch::jit::Module& script, const auto& model) {
    torch::optim::SGD sgd(rig::parameters(script), 0.1);
    rig::Optimizer optimizer(sgd);
    for (int64_t step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      model(rows_of_step(step).requires_grad_()).toTensor().sin().sum().backward();
      optimizer.step();
    }
    return script;
  };
  const auto first = make_script(0);
  const auto second = make_script(0);
  train(first, rig::make_ddp(first));
  EXPECT_TRUE(same_whole_state(train(second, rig::fully_shard(second)), first, 1e-5));
}

TEST(FullySharded, RecomputesAlsoNestedAndByHand) {
  for (const std::string how : {"once", "nested", "by hand"}) {
    SCOPED_TRACE(how);
    expect_like_ddp([&] {
      auto net = std::make_shared<Layers>([how](Layers& own, const Tensor& x) {
        auto& block = *own.named_children()["block"]->as<nn::Sequential>();
        const Tensor y = own.through(0, x);
        if (how == "by hand") return own.through(1, Rerun::apply(y, &block));
        const auto inner = [&block](const Tensor& t) { return block.forward(t); };
        const auto outer = [&own, inner](const Tensor& t) {
          return own.through(1, rig::recompute(inner, own.through(2, t)));
        };
        return how == "once" ? rig::recompute(inner, y) : rig::recompute(outer, y);
      });
      net->register_module(
          "block", here::placed(nn::Sequential(nn::Linear(8, 16), nn::Tanh(), nn::BatchNorm1d(16),
                                               nn::Dropout(0.1), nn::Linear(16, 8))));
      return net;
    });
  }
}

TEST(FullySharded, TakesACustomFunctionThatSavesAWeight) {
  struct Product : torch::autograd::Function<Product> {
    static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                          const Tensor& weight) {
      context->save_for_backward({x, weight});
      return x.mm(weight);
    }
    static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                   const torch::autograd::variable_list& from) {
      const auto saved = context->get_saved_variables();
      return {from[0].mm(saved[1].t()), saved[0].t().mm(from[0])};
    }
  };
  expect_like_ddp(layers_with([](Layers& own, const Tensor& x) {
    return own.through(2, Product::apply(own.through(0, x), own.all[1]->weight));
  }));
}

TEST(FullySharded, TakesAGradientPenalty) {
  expect_like_ddp(layers_with([](Layers& own, const Tensor& x) {
    const Tensor input = x.clone().requires_grad_();
    const Tensor y = own.through(2, own.through(1, own.through(0, input)));
    return y + torch::autograd::grad({y.sum()}, {input}, {}, true, true)[0].square();
  }));
}

TEST(FullySharded, GivesDdpsLossesInMixedPrecision) {
  const Warnings of_slow_precisions;
  for (const auto precision : {rig::Precision::BFloat16, rig::Precision::Float16}) {
    const rig::OptimizerOptions options{.precision = precision, .loss_scale = {.initial = 1024}};
    auto replicated = replicated_trainee(make_uneven_mlp(), options);
    auto sharded = sharded_trainee(make_uneven_mlp(), options);
    EXPECT_TRUE(same(sharded.step(0)[0], replicated.step(0)[0]));
    EXPECT_EQ(sharded.net->parameters()[0].scalar_type(), torch::kFloat);
    expect_like_ddp(make_uneven_mlp, options, {.share_memory = false}, 2e-3);
    expect_like_ddp(layers_with([](Layers& own, const Tensor& x) {
                      const auto last = [&own](const Tensor& t) { return own.through(1, t); };
                      return rig::recompute(last, own.through(0, x).matmul(own.all[2]->weight.t()));
                    }),
                    options, kSmallBlocks, 2e-3);
  }
}

TEST(FullySharded, AnOverflowOnOneRankSkipsTheStepOnAll) {
  const Warnings of_slow_precisions;
  auto run = sharded_trainee(make_uneven_mlp(), {.precision = rig::Precision::Float16});
  const double factor = rig::World().rank() == 1 ? INFINITY : 1;
  run.optimizer.scale_loss(run.model(rows_of_step(0)).mean() * factor).backward();
  run.optimizer.step();
  EXPECT_TRUE(run.optimizer.step_was_skipped());
  EXPECT_TRUE(same_whole_state(run.net, make_uneven_mlp()));
}

TEST(FullySharded, StepsNarrowWeightsThroughMasters) {
  const auto make = [] {
    auto net = layers_with([](Layers& own, const Tensor& x) {
      return own.through(1, own.through(0, x.to(torch::kBFloat16)));
    })();
    rig::move_to(net, torch::kBFloat16);
    return net;
  };
  expect_like_ddp(make, {.master_weights = true}, kSmallBlocks, 2e-2);
}

template <typename Stock, typename Options>
void expect_steps_like_ddp(const Options& options, bool fused = true) {
  const auto train = [&](const nn::Sequential& net, const auto& model) {
    const auto all = net->parameters();
    Stock stock(std::vector(all.begin(), all.begin() + 2), options);
    rig::Optimizer optimizer(stock, {.fused = fused});
    rig::LambdaLR schedule(stock, rig::warmup_cosine(2, 8));
    for (int64_t step = 0; step < 5; ++step) {
      if (step == 1) optimizer.add_param_group(std::vector(all.begin() + 2, all.end()));
      if (step == 2) optimizer.load_state_dict(optimizer.state_dict());
      // The later group's gradients build up over the first step.
      step == 3 ? net.ptr()->zero_grad() : optimizer.zero_grad(step % 2 == 1);
      model(rows_of_step(step)).sin().sum().backward();
      optimizer.clip_grad_value(0.5);
      optimizer.step();
      schedule.step();
    }
  };
  const auto first = make_uneven_mlp();
  const auto second = make_uneven_mlp();
  train(first, rig::make_ddp(first));
  train(second, rig::fully_shard(second, kSmallBlocks));
  EXPECT_TRUE(same_whole_state(second, first, 1e-5));
}

TEST(FullySharded, StepsWithEachStockOptimizerAndASchedule) {
  namespace optim = torch::optim;
  expect_steps_like_ddp<optim::SGD>(optim::SGDOptions(0.01).momentum(0.9));
  expect_steps_like_ddp<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true).eps(1e-2));
  expect_steps_like_ddp<optim::AdamW>(optim::AdamWOptions(0.01).eps(1e-2), false);
  expect_steps_like_ddp<optim::Adagrad>(optim::AdagradOptions(0.01).initial_accumulator_value(0.1));
  expect_steps_like_ddp<optim::RMSprop>(optim::RMSpropOptions(0.001).eps(1e-2));
}

TEST(FullySharded, KeepsOnlyItsShareOfTheState) {
  const rig::World world;
  auto run = sharded_trainee(make_mlp(0, 401, 2));
  run.step(0);
  int64_t kept = 0;
  for (const auto& entry : run.adamw.state())
    kept += dynamic_cast<torch::optim::AdamWParamState&>(*entry.second).exp_avg().numel();
  EXPECT_LT(kept, (rig::count_parameters(run.net) / world.size()) + 300);
  EXPECT_EQ(world.all_reduce(here::tensor(kept)).item<int64_t>(), rig::count_parameters(run.net));
}

TEST(FullySharded, TrainsTwoModelsInOneBackwardPassBesideAReplicatedOne) {
  const auto train = [](const auto& wrap) {
    nn::Sequential all(
        layers_with([](Layers& own, const Tensor& x) { return own.through(0, x); })(),
        layers_with([](Layers& own, const Tensor& x) { return own.through(1, x); })());
    const auto first = wrap(all->ptr<Layers>(0));
    const auto second = wrap(all->ptr<Layers>(1));
    auto head = replicated_trainee(make_mlp(1));
    torch::optim::SGD sgd(all->parameters(), 0.1);
    rig::Optimizer optimizer(sgd);
    for (int64_t step = 0; step < 3; ++step) {
      head.model(first(second(first(rows_of_step(step))))).sin().sum().backward();
      optimizer.step();
      head.optimizer.step();
    }
    return all;
  };
  const auto replicated = train([](const auto& net) { return rig::make_ddp(net); });
  const auto sharded = train([](const auto& net) { return rig::fully_shard(net, kSmallBlocks); });
  EXPECT_TRUE(same_whole_state(sharded, replicated, 1e-5));
}

TEST(FullySharded, ShardsWithinTeamsAndReplicatesBetweenThem) {
  const rig::World world;
  // Teams of one, and on four ranks of two.
  for (int teams = 2; teams <= world.size(); ++teams) {
    const auto team = world.split(world.rank() % teams);
    const auto net = make_normed_cnn();
    if (world.size() % teams != 0) {
      EXPECT_THAT(error_of([&] { return rig::fully_shard(net, team); }),
                  HasSubstr("teams of one size"));
      continue;
    }
    auto replicated = replicated_trainee(make_normed_cnn());
    Trainee sharded(net, rig::fully_shard(net, team, kSmallBlocks));
    for (int64_t step = 0; step < 3; ++step)
      EXPECT_TRUE(close(sharded.step(step), replicated.step(step)));
    EXPECT_TRUE(same_whole_state(net, replicated.net, 1e-5));
  }
}

TEST(FullySharded, WithoutReplicationEachTeamTrainsItsOwnModel) {
  const rig::World world;
  const auto team = world.split(world.rank() / 2);
  const auto first = make_mlp(world.rank() / 2);
  const auto second = make_mlp(world.rank() / 2);
  Trainee replicated(first, rig::make_ddp(first, team));
  Trainee sharded(second, rig::fully_shard(second, team, {.replicate = false}));
  EXPECT_TRUE(close(sharded.step(0), replicated.step(0)));
  EXPECT_TRUE(same_whole_state(second, first, 1e-5));
}

TEST(FullySharded, AveragesItsWeightsInShares) {
  const auto average = [](auto&& run) {
    rig::Ema ema(run.net, 0.5);
    for (int64_t step = 0; step < 3; ++step) {
      run.step(step);
      ema.update();
    }
    const auto evaluate = [&] {
      const rig::Evaluation scope(run.net);
      return run.model(rows_of_step(9));
    };
    const Tensor before = evaluate();
    Tensor averaged;
    {
      const auto scope = ema.apply();
      averaged = evaluate();
    }
    EXPECT_TRUE(same(evaluate(), before));
    EXPECT_FALSE(close(averaged, before));
    return torch::cat({averaged.flatten(), whole_state(ema.averages())["6.weight"].flatten()});
  };
  EXPECT_TRUE(close(average(sharded_trainee(make_normed_cnn())),
                    average(replicated_trainee(make_normed_cnn()))));
}

}  // namespace
