// Equal weights of several models in one pool.

#include "tests/exported/fuzzer.h"
#include "tests/pool/siblings.h"
#include "torchrig/core/storage.h"

namespace {

constexpr int64_t kBackbone = SiblingImpl::kBackboneBytes;
constexpr int64_t kHead = SiblingImpl::kHeadBytes;

#define TORCHRIG_NEEDS_SHARING() \
  if (!rig::detail::can_refuse_writes()) GTEST_SKIP() << "this LibTorch does not tell of writes"

TEST(Pool, HoldsEqualWeightsOnceWhateverFilesTheyCameFrom) {
  TORCHRIG_NEEDS_SHARING();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = kBackbone + (4 * kHead)},
                      {.poison = true});
  std::vector<SiblingHandle> all;
  for (const char* name : {"a.safetensors", "b.pack", "c.pt", ""})
    all.push_back(add_sibling(pool, Sibling(0, all.size()), *name != 0 ? folder / name : ""));
  for (size_t i = 0; i < 8; ++i)
    EXPECT_TRUE(same(all[i % 4](sibling_tokens()), answer_of(Sibling(0, i % 4))));
  EXPECT_EQ(pool.stats().bytes_in_use, kBackbone + (4 * kHead));
  EXPECT_EQ(pool.stats().evictions, 0);
  EXPECT_LE(all[1].stats().bytes_loaded, kHead);

  std::filesystem::remove(folder / "a.safetensors");
  all.erase(all.begin());
  EXPECT_EQ(pool.stats().bytes_in_use, kBackbone + (3 * kHead));
  EXPECT_TRUE(same(all[0](sibling_tokens()), answer_of(Sibling(0, 1))));
  for (const SiblingHandle& handle : all) handle.evict();
  EXPECT_EQ(pool.stats().bytes_in_use, 0);
  for (size_t i = 0; i < 3; ++i)
    EXPECT_TRUE(same(all[i](sibling_tokens()), answer_of(Sibling(0, i + 1))));
}

TEST(Pool, SwitchesBetweenSiblingsForTheCostOfWhatDiffers) {
  TORCHRIG_NEEDS_SHARING();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = kBackbone + kHead});
  const std::array both{add_sibling(pool, Sibling(0, 0), folder / "a.safetensors"),
                        add_sibling(pool, Sibling(0, 1), folder / "b.safetensors")};
  for (size_t i = 0; i < 6; ++i)
    EXPECT_TRUE(same(both[i % 2](sibling_tokens()), answer_of(Sibling(0, i % 2))));
  EXPECT_EQ(pool.stats().evictions, 5);
  EXPECT_LE(pool.stats().bytes_loaded, kBackbone + (6 * kHead));
}

TEST(Pool, CountsEqualWeightsOfPinnedModelsOnce) {
  TORCHRIG_NEEDS_SHARING();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = kBackbone + (3 * kHead)});
  std::vector<SiblingHandle> all;
  all.reserve(4);
  for (uint64_t i = 0; i < 4; ++i)
    all.push_back(add_sibling(pool, Sibling(0, i), folder / (std::to_string(i) + ".safetensors")));
  for (size_t i = 0; i < 3; ++i) all[i].pin();
  EXPECT_EQ(kind_thrown_by([&] { all[3].pin(); }), rig::Error::Kind::Capacity);
  all[0].unpin();
  all[3].pin();
  for (size_t i = 1; i < 4; ++i)
    EXPECT_TRUE(same(all[i](sibling_tokens()), answer_of(Sibling(0, i))));
}

TEST(Pool, SharesNoWeightThatDiffersInOneElement) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto altered = [] {
    Sibling model(0);
    model->hidden->weight.data()[30][5] += 1;
    return model;
  };
  const auto first = add_sibling(pool, Sibling(0), folder / "a.safetensors");
  const auto second = add_sibling(pool, altered(), folder / "b.safetensors");
  EXPECT_TRUE(same(first(sibling_tokens()), answer_of(Sibling(0))));
  EXPECT_TRUE(same(second(sibling_tokens()), answer_of(altered())));
  EXPECT_FALSE(same(answer_of(altered()), answer_of(Sibling(0))));
}

TEST(Pool, KeepsAWriteToASharedWeightFromTheOtherModels) {
  using Write = std::function<void(SiblingImpl&)>;
  std::vector<Write> writes{[](SiblingImpl& model) { model.embed->weight.detach()[0].zero_(); }};
  // On a device, a pool does not keep such writes through an eviction.
  if (here::is_cpu()) {
    writes.emplace_back([](SiblingImpl& model) { model.hidden->weight.data().mul_(2); });
    writes.emplace_back([](SiblingImpl& model) { *model.hidden->bias.data_ptr<float>() += 1; });
  }
  for (const Write& write : writes) {
    for (const bool is_before_sharing : {true, false}) {
      const TempFolder folder;
      rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, {.poison = true});
      const auto writer = add_sibling(pool, Sibling(0), folder / "a.safetensors");
      const auto other = add_sibling(pool, Sibling(0), folder / "b.safetensors");
      Sibling written(0);
      write(*written);
      writer(sibling_tokens());
      if (!is_before_sharing) other(sibling_tokens());
      writer.run(write);
      for (int round = 0; round < 2; ++round) {
        EXPECT_TRUE(same(other(sibling_tokens()), answer_of(Sibling(0))));
        EXPECT_TRUE(same(writer(sibling_tokens()), answer_of(written)));
        EXPECT_GT(pool.stats().bytes_in_use, kBackbone + kHead);
        writer.evict();
      }
    }
  }
}

TEST(Pool, TrainsBesideTheWeightsThatItServes) {
  TORCHRIG_NEEDS_SHARING();
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = kBackbone + kHead + 4096});
  const auto served = add_sibling(pool, Sibling(0), folder / "a.safetensors");
  const auto streamed = pool.add(make_mlp(0, 16, 8));
  Sibling learner(0);
  Sibling alone(0);
  const auto lent = pool.add(learner, folder / "a.safetensors");
  const auto descend = [](Sibling& model, const Tensor& shift) {
    const Tensor loss =
        model->head(model->hidden(model->embed(sibling_tokens()) + shift)).sin().sum();
    shift.data() -= torch::autograd::grad({loss}, {shift})[0] / 100;
  };
  const std::array shifts{here::zeros(19).requires_grad_(), here::zeros(19).requires_grad_()};
  for (int step = 0; step < 30; ++step) descend(alone, shifts[0]);

  std::atomic<bool> may_end = false;
  auto task = pool.train(lent, [&](int64_t step) {
    if (step < 30) descend(learner, shifts[1]);
    may_end = step >= 29;
  });
  while (!may_end) {
    EXPECT_TRUE(same(served(sibling_tokens()), answer_of(Sibling(0))));
    EXPECT_TRUE(
        close(streamed(here::ones({1, 8})), make_mlp(0, 16, 8)->forward(here::ones({1, 8}))));
  }
  EXPECT_THAT(error_of([&] { lent.evict(); }), HasSubstr("is being trained"));
  task.stop();
  EXPECT_TRUE(same(shifts[1], shifts[0]));
  EXPECT_EQ(served.stats().bytes_loaded, 0);
  lent.evict();
}

TEST(Exported, FilesThatDifferOnlyInTheirWeightsShareOneProgram) {
  const TempFolder folder;
  auto changed = rig::load_exported(stored_program());
  changed->parameters()[0].data().mul_(2);
  changed->save_program(folder / "changed.pt2");
  changed->eval();
  const auto constants_of = [](const rig::Exported& net) {
    return rig::detail::facts_of(*net, at::kCPU).constants.at(0);
  };
  const rig::ExportedOptions lazily{.load_weights = false};
  const auto first = rig::load_exported(stored_program(), lazily);
  auto second = rig::load_exported(folder / "changed.pt2", lazily);
  EXPECT_TRUE(constants_of(first).is_same(constants_of(second)));
  EXPECT_FALSE(constants_of(first).is_same(
      constants_of(rig::load_exported(stored_program("2.13"), lazily))));
  rig::load(second, folder / "changed.pt2");
  second->eval();
  const Tensor tokens = torch::arange(3);
  EXPECT_TRUE(same(second(tokens).toTensor(), changed(tokens).toTensor()));
}

}  // namespace
