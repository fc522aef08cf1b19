#include "tests/support/support.h"

namespace {

nn::Sequential make_three_layers() {
  return nn::Sequential(nn::Embedding(nn::EmbeddingOptions(3, 2).padding_idx(0)), nn::Linear(2, 2),
                        nn::Linear(2, 2));
}

template <typename Build>
auto without_init(const Build& build) {
  const rig::SkipInit scope;
  return build();
}

TEST(SkipInit, TheFirstUseOfWeightsThatALoadLeftOutNamesThem) {
  const TempFolder folder;
  auto trained = make_three_layers();
  rig::save(trained, folder / "trained.safetensors");
  auto net = without_init(make_three_layers);
  rig::load(net, folder / "trained.safetensors", {.skip = {"2"}});
  rig::move_to(net, torch::kDouble);
  rig::move_to(net, torch::kFloat);
  const Tensor tokens = torch::arange(3);
  const Tensor head = net->parameters()[3];
  const std::vector<std::function<void()>> uses{
      [&] { net->forward(tokens); },
      [&] { rig::evaluating([&] { return net->forward(tokens); }, net)(); },
      [&] { head.detach().mul_(2); },
      [&] { head[0][0].item(); },
      [&] { head.clone().sum(); },
      [&] { torch::ones({2, 2}).copy_(head.detach()); },
      [&] {
        torch::optim::SGD sgd(net->parameters(), 0.1);
        rig::Optimizer(sgd).step();
      },
      [&] { rig::save(net, folder / "net.safetensors"); },
      [&] { rig::load_state_dict(trained, rig::state_dict(net)); }};
  for (const auto& use : uses) {
    EXPECT_EQ(kind_thrown_by(use), rig::Error::Kind::Unset);
    EXPECT_THAT(error_of(use),
                AllOf(HasSubstr("2.weight"), HasSubstr("2.bias"), testing::Not(HasSubstr("1."))));
  }
  EXPECT_THAT(error_of<c10::Error>([&] { return head.data_ptr(); }), HasSubstr("2.weight"));
  rig::load(net, folder / "trained.safetensors", {.skip = {"0", "1"}});
  EXPECT_TRUE(same(net->forward(tokens), trained->forward(tokens)));
  EXPECT_EQ(head.key_set(), trained->parameters()[3].key_set());
}

TEST(SkipInit, WritingAllOfAWeightSetsIt) {
  auto net = without_init(make_three_layers);
  net->to(torch::kDouble);
  const std::vector<Tensor> weights = net->parameters();
  const torch::NoGradGuard no_grad;
  net[1]->as<nn::Linear>()->reset_parameters();
  nn::init::eye_(weights[3]);
  weights[4].data().zero_();
  for (const int64_t row : {2, 2, 0, 1}) {
    EXPECT_EQ(kind_thrown_by([&] { return weights[0].sum(); }), rig::Error::Kind::Unset);
    weights[0][row].fill_(row).mul_(2);
  }
  EXPECT_TRUE(same(net->forward(torch::tensor({2})),
                   net[1]->as<nn::Linear>()->forward(torch::full({1, 2}, 4, torch::kDouble))));
}

TEST(SkipInit, WhatAConstructorComputesFromItsWeightsIsUnsetToo) {
  const auto build = [] {
    const auto net = std::make_shared<Bag>();
    const torch::NoGradGuard no_grad;
    const Tensor direction = net->parameter("direction", torch::empty({3, 2}));
    direction.uniform_(-1, 1).erfinv_().mul_(0.02);
    net->parameter("length", direction.norm(2, 1));
    net->parameter("own", torch::empty(2)).data().normal_();
    net->register_buffer("constant", torch::ones(1).type_as(direction));
    return net;
  };
  const auto net = without_init(build);
  rig::load_state_dict(net, rig::state_dict(build()), {.skip = {"length", "own", "constant"}});
  EXPECT_THAT(error_of([&] { return net->parameters()[1].sum(); }),
              HasSubstr(R"(given to "length" after)"));
  EXPECT_TRUE(net->parameters()[2].isfinite().all().item<bool>());
}

TEST(SkipInit, DrawsNothingForWeightsButKeepsConstants) {
  torch::manual_seed(0);
  const Tensor expected = torch::rand(3);
  torch::manual_seed(0);
  const rig::SkipInit scope;
  const nn::Sequential net(nn::Linear(9, 9), nn::Embedding(9, 9), nn::Conv2d(2, 2, 3),
                           nn::LSTM(3, 3), nn::BatchNorm1d(4));
  EXPECT_TRUE(same(torch::rand(3), expected));
  EXPECT_TRUE(same(net->named_buffers()["4.running_var"], torch::ones(4)));
}

}  // namespace
