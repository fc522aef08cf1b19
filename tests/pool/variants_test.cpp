// Variants of modules that are written in C++. Python's tests have those of exported programs.

#include "tests/exported/fuzzer.h"
#include "tests/pool/siblings.h"

namespace {

std::filesystem::path save_head(const Sibling& model, const std::filesystem::path& path) {
  for (auto& item : model->named_parameters()) item->requires_grad_(item.key().starts_with("head"));
  rig::save(model, path, {.only = rig::Only::Trainable});
  return path;
}

TEST(Pool, AVariantAnswersAsItsMergedModelAndTakesOnlyWhatDiffers) {
  // With the last two, the variant has no room beside its base, and the base has none to be whole.
  for (const int64_t capacity :
       {int64_t{1} << 20, SiblingImpl::kBackboneBytes + SiblingImpl::kHeadBytes, int64_t{6144}}) {
    const TempFolder folder;
    rig::ModelPool pool({.device = here::device(), .capacity_bytes = capacity}, {.poison = true});
    const auto base = add_sibling(pool, Sibling(0), folder / "base.safetensors");
    const SiblingAdapter adapter(0);
    const auto adapted = pool.add_variant(base, adapter.save(folder / "adapter"));
    const auto headed =
        pool.add_variant(base, save_head(Sibling(0, 1, 5), folder / "head.safetensors"));
    for (int round = 0; round < 2; ++round) {
      EXPECT_TRUE(close(adapted(sibling_tokens()), answer_of(adapter.merged_into(Sibling(0)))));
      EXPECT_TRUE(close(headed.submit(sibling_tokens()).get(), answer_of(Sibling(0, 1, 5))));
      EXPECT_TRUE(same(base(sibling_tokens()), answer_of(Sibling(0))));
      adapted.evict();
      base.evict();
    }
    EXPECT_EQ(adapted.bytes(), 2048);
    EXPECT_EQ(adapted.stats().loads, 2);
    const Tensor weight = adapted.run([](SiblingImpl& model) { return model.hidden->weight; });
    EXPECT_TRUE(close(weight, adapter.merged_into(Sibling(0))->hidden->weight));
  }
}

TEST(Pool, GivesEachRowOfAMixedCallItsOwnVariant) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto base = add_sibling(pool, Sibling(0), folder / "base.safetensors");
  const SiblingAdapter first(0, 1);
  const SiblingAdapter second(1, 9);
  const auto a = pool.add_variant(base, first.save(folder / "a"));
  const auto b = pool.add_variant(base, second.save(folder / "b"));
  const auto c = pool.add_variant(base, save_head(Sibling(0, 1, 2), folder / "c.safetensors"));
  const std::vector rows{a, a, base, b, c, a};
  const std::array alone{first.merged_into(Sibling(0)),
                         first.merged_into(Sibling(0)),
                         Sibling(0),
                         second.merged_into(Sibling(0)),
                         Sibling(0, 1, 2),
                         first.merged_into(Sibling(0))};
  const int64_t calls = base.stats().hits;
  const Tensor answers = rig::call_mixed(rows, sibling_tokens(6));
  EXPECT_EQ(base.stats().hits, calls + 1);
  for (int64_t row = 0; row < 6; ++row) {
    const Tensor own = answer_of(alone[row], 6)[row];
    EXPECT_TRUE(close(answers[row].slice(1, 0, own.size(1)), own)) << row;
  }
  EXPECT_TRUE(answers[4].select(1, 2).isneginf().all().item<bool>());

  EXPECT_THAT(error_of([&] { return rig::call_mixed(rows, sibling_tokens(12)); }),
              HasSubstr("a handle for each row"));
  const auto other = add_sibling(pool, Sibling(1), "");
  EXPECT_THAT(error_of([&] { return rig::call_mixed(std::vector{a, other}, sibling_tokens()); }),
              HasSubstr("the variants of one"));
  EXPECT_THAT(error_of([&] { return pool.add_variant(a, folder / "b"); }),
              HasSubstr("is itself a variant"));
}

TEST(Pool, AVariantIsRefusedOnOtherWeightsUnlessItFollowsThem) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto base = add_sibling(pool, Sibling(0), folder / "base.safetensors");
  const SiblingAdapter adapter(0);
  const auto bound = pool.add_variant(base, adapter.save(folder / "adapter"));
  const auto follower = pool.add_variant(base, folder / "adapter", {.follow_base = true});
  const auto foreign = save_head(Sibling(1, 1), folder / "head.safetensors");
  EXPECT_THAT(error_of([&] { return pool.add_variant(base, foreign); }), HasSubstr("follow_base"));

  base.replace(rig::state_dict(Sibling(1)));
  EXPECT_THAT(error_of([&] { return bound(sibling_tokens()); }), HasSubstr("follow_base"));
  EXPECT_TRUE(close(follower(sibling_tokens()), answer_of(adapter.merged_into(Sibling(1)))));
  EXPECT_TRUE(close(pool.add_variant(base, foreign)(sibling_tokens()), answer_of(Sibling(1, 1))));
  base.replace(folder / "base.safetensors");
  EXPECT_TRUE(close(bound(sibling_tokens()), answer_of(adapter.merged_into(Sibling(0)))));
}

TEST(Pool, AVariantIsReplacedWholeOrNotAtAll) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto base = add_sibling(pool, Sibling(0), folder / "base.safetensors");
  const auto variant = pool.add_variant(base, SiblingAdapter(0).save(folder / "adapter"));
  const auto answers_as = [&](const SiblingAdapter& adapter) {
    return close(variant(sibling_tokens()), answer_of(adapter.merged_into(Sibling(0))));
  };
  variant.pin();
  variant.replace(SiblingAdapter(1, 5).save(folder / "wider"));
  EXPECT_TRUE(answers_as(SiblingAdapter(1, 5)));
  EXPECT_THAT(error_of([&] { variant.replace(SiblingAdapter(2, 4).tensors); }),
              HasSubstr("lora_embedding_A"));
  EXPECT_TRUE(answers_as(SiblingAdapter(1, 5)));

  const SiblingAdapter trained(3, 5);
  Bag nothing;
  pool.train(nothing, [&](int64_t) { variant.replace(trained.tensors); }, {.steps = 2}).wait();
  EXPECT_FALSE(variant.is_resident());
  EXPECT_TRUE(answers_as(trained));

  // A file that is rewritten where it is gives the next load its values.
  variant.replace(folder / "adapter");
  variant.evict();
  rig::save_tensors(SiblingAdapter(4).tensors, folder / "new.safetensors");
  std::filesystem::copy_file(folder / "new.safetensors",
                             folder / "adapter/adapter_model.safetensors",
                             std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(answers_as(SiblingAdapter(4)));
}

TEST(Pool, AVariantNeverAnswersAsTheBareBase) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  Sibling module(0);
  const Tensor kept_view = module->hidden->weight.detach()[3];
  const auto base = add_sibling(pool, module, folder / "base.safetensors");
  const SiblingAdapter adapter(0);
  const auto variant = pool.add_variant(base, adapter.save(folder / "adapter"));
  const auto unusual = [](SiblingImpl& model) {
    const Tensor& weight = model.hidden->weight;
    return torch::cat({weight, weight}).sum(0) + weight.chunk(2)[1].sum() +
           here::ones({1, 67}).mm(weight).flatten();
  };
  EXPECT_TRUE(close(variant.run(unusual), unusual(*adapter.merged_into(Sibling(0))), 1e-4));
  EXPECT_THAT(error_of([&] { return variant.run([&](SiblingImpl&) { return kept_view.sum(); }); }),
              HasSubstr("keeps a view"));
  EXPECT_THAT(
      error_of([&] { variant.run([](SiblingImpl& model) { model.hidden->weight.zero_(); }); }),
      HasSubstr("writes to a tensor"));
  EXPECT_TRUE(same(base(sibling_tokens()), answer_of(Sibling(0))));
  EXPECT_THAT(error_of([&] { return pool.train(variant, [](int64_t) {}); }),
              HasSubstr("load_lora"));
  const auto with_pointers = pool.add(Sibling(0), "", {.pipelined = false});
  EXPECT_THAT(error_of([&] { return pool.add_variant(with_pointers, folder / "adapter"); }),
              HasSubstr("not pipelined"));
}

TEST(Exported, AnAdapterThatWasTrainedOnAnyDeviceIsAVariantThere) {
  const TempFolder folder;
  const Tensor tokens = here::arange(6);
  auto net = here::placed(rig::load_exported(stored_program()));
  net->eval();
  const Tensor bare = net(tokens).toTensor();
  net->add_lora({.target_modules = {"embed", "fc"}, .r = 2, .use_dora = true});
  EXPECT_TRUE(close(net(tokens).toTensor(), bare));
  torch::optim::SGD sgd(rig::parameters(net, rig::Only::Trainable), 0.5);
  // Its BatchNorm moves too.
  net->train();
  net(tokens).toTensor().sin().mean().backward();
  sgd.step();
  net->eval();
  net->save_lora(folder / "adapter");
  const Tensor trained = net(tokens).toTensor();
  EXPECT_FALSE(close(trained, bare, 1e-3));

  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto base =
      pool.add(rig::load_exported(stored_program(), {.load_weights = false}), stored_program());
  EXPECT_TRUE(close(pool.add_variant(base, folder / "adapter")(tokens).toTensor(), trained));
}

}  // namespace
