#include <random>
#include <set>

#include "tests/support/support.h"

namespace {

using rig::Only;

TEST(Count, TakesEveryFormOfModule) {
  const nn::Linear holder(3, 2);
  const nn::LinearImpl on_stack(3, 2);
  EXPECT_EQ(rig::count_parameters(holder), 8);
  EXPECT_EQ(rig::count_parameters(holder.ptr()), 8);
  EXPECT_EQ(rig::count_parameters(on_stack), 8);
  EXPECT_EQ(rig::count_parameters(make_script(0)), 18);
  EXPECT_THAT(error_of([] { rig::count_parameters(nn::Linear(nullptr)); }), HasSubstr("null"));
}

TEST(Count, SharedElementsCountOnceAndDisjointViewsAll) {
  for (const auto device : {torch::kCPU, torch::kMeta}) {
    const Tensor block = torch::empty({4, 6}, device);
    const auto count = [](const std::vector<Tensor>& tensors) {
      Bag bag;
      for (const Tensor& tensor : tensors)
        bag.parameter(c10::str('p', bag.parameters().size()), tensor.detach());
      return rig::count_parameters(bag);
    };
    EXPECT_EQ(count({block, block, block.t()}), 24);
    EXPECT_EQ(count({block.slice(0, 0, 2), block.slice(0, 2, 4)}), 24);
    EXPECT_EQ(count({block.slice(1, 0, 2), block.slice(1, 2, 3)}), 12);
    EXPECT_EQ(count({block.slice(1, 0, 3), block.slice(1, 2, 4)}), 16);
    EXPECT_EQ(count({block, torch::empty({4, 6}, device), torch::empty({0}, device),
                     torch::empty({0}, device)}),
              48);
  }
}

TEST(Count, MemoryThatIsTrainableUnderAnyNameIsNotFrozen) {
  Bag bag;
  const Tensor shared = torch::zeros(5);
  bag.parameter("a", shared.detach(), false);
  bag.parameter("b", shared.detach());
  bag.parameter("c", torch::zeros(3), false);
  EXPECT_EQ(rig::count_parameters(bag, Only::Trainable), 5);
  EXPECT_EQ(rig::count_parameters(bag, Only::Frozen), 3);
}

TEST(Count, AModuleInsideItselfIsAnError) {
  const auto bag = std::make_shared<Bag>();
  bag->register_module("self", bag);
  EXPECT_THAT(error_of([&] { rig::count_parameters(bag); }), HasSubstr("inside itself"));
  bag->unregister_module("self");
}

TEST(Names, LookUpWorksBothWays) {
  Bag root;
  const nn::Conv2d conv(1, 2, 3);
  root.register_module("layer1", std::make_shared<Bag>())->register_module("conv", conv);
  const auto names = rig::full_names(root, "net");
  EXPECT_EQ(names.of(conv).full_name, "net->layer1->conv");
  EXPECT_EQ(names.of(conv->bias).full_name, "net->layer1->conv->p1");
  EXPECT_EQ(names.of(conv->bias).dotted_name, "layer1.conv.bias");
  EXPECT_TRUE(names.module("layer1.conv").module == conv);
  EXPECT_TRUE(names.parameter("net->layer1->conv->p0").tensor.is_same(conv->weight));
  EXPECT_THAT(error_of([&] { names.module("layer2"); }), HasSubstr("\"layer2\""));
  EXPECT_THAT(error_of([&] { names.of(torch::ones(1)); }), HasSubstr("not a registered parameter"));
}

TEST(Summary, ShowsShapesTiesFrozenAndOrphans) {
  LanguageModel model;
  model->head->weight = model->embed->weight;
  EXPECT_THAT(rig::summary(model),
              AllOf(HasSubstr("head: Linear"), HasSubstr("[10, 4]  float32"), HasSubstr("orphan")));
  rig::tie(model, "head.weight", "embed.weight");
  model->embed->weight.requires_grad_(false);
  EXPECT_THAT(rig::summary(model),
              AllOf(HasSubstr("frozen, tied to embed.weight"), testing::Not(HasSubstr("orphan")),
                    HasSubstr("40 parameters (0 trainable, 40 frozen), 160 B")));
}

// A tree whose parameters are new, repeated, or share memory, and whose submodules may repeat.
struct RandomTree {
  explicit RandomTree(uint64_t seed) : random(seed) { root = grow(0); }

  std::shared_ptr<Bag> grow(int depth) {
    if (!finished.empty() && random() % 6 == 0) return finished[random() % finished.size()];
    auto bag = std::make_shared<Bag>();
    for (size_t i = random() % 4; i > 0; --i) {
      const std::string name = c10::str('w', i);
      if (const size_t choice = distinct.empty() ? 0 : random() % 4; choice < 2) {
        distinct.push_back(bag->parameter(
            name, torch::randn({1 + static_cast<int64_t>(random() % 5), 3}), choice == 0));
      } else {
        const Tensor& old = distinct[random() % distinct.size()];
        bag->parameter(name, choice == 2 ? old : old.detach(), old.requires_grad());
      }
    }
    for (size_t i = depth < 3 ? random() % 4 : 0; i > 0; --i)
      bag->register_module(c10::str('m', i), grow(depth + 1));
    return finished.emplace_back(bag);
  }

  std::mt19937_64 random;
  std::vector<Tensor> distinct;
  std::vector<std::shared_ptr<Bag>> finished;
  std::shared_ptr<Bag> root;
};

TEST(RandomTrees, CountsNamesAndTiesHoldThroughMoves) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const RandomTree tree(seed);
    std::array<int64_t, 2> expected{};
    for (const Tensor& tensor : tree.distinct)
      expected[tensor.requires_grad() ? 1 : 0] += tensor.numel();
    const auto names = rig::full_names(tree.root);
    const auto stock = tree.root->named_parameters();
    ASSERT_EQ(names.parameters().size(), stock.size());
    for (const auto& entry : names.parameters()) {
      EXPECT_TRUE(stock[entry.dotted_name].is_same(names.parameter(entry.full_name).tensor));
    }
    const rig::Ties ties = rig::find_ties(tree.root);
    const auto before = rig::state_dict(tree.root);
    rig::move_to(tree.root, torch::kDouble);
    for (const auto& item : rig::state_dict(tree.root))
      EXPECT_TRUE(same(*item, before[item.key()].to(torch::kDouble)));
    for (const auto device : {torch::kCPU, torch::kMeta}) {
      rig::move_to(tree.root, device);
      EXPECT_EQ(rig::find_ties(tree.root), ties);
      EXPECT_EQ(rig::count_parameters(tree.root, Only::Frozen), expected[0]);
      EXPECT_EQ(rig::count_parameters(tree.root, Only::Trainable), expected[1]);
      EXPECT_EQ(rig::count_parameters(tree.root), expected[0] + expected[1]);
    }
  }
}

}  // namespace
