// freeze(), and when a program that is not frozen runs compiled.

#include <future>

#include "tests/cpu/tuned.h"
#include "tests/exported/fuzzer.h"

namespace {

Tensor logits_of(const rig::Exported& net) {
  return net(torch::arange(6)).toTensor();
}

// Whether a call makes the operator that stands for linear layers.
bool runs_compiled(const rig::Exported& net) {
  struct Finder : rig::detail::Interceptor {
    void intercept(rig::detail::OperatorCall& call) override {
      has_found = has_found || call.schema().name() == "torchrig::fused_linear";
      call.proceed();
    }
    bool has_found = false;
  } finder;
  const rig::detail::InterceptScope scope(finder);
  logits_of(net);
  return finder.has_found;
}

TEST(Frozen, IsInEvalModeForGoodAndHasTheSameWeightsAndOutputs) {
  const auto twin = rig::load_exported(stored_program());
  twin.ptr()->eval();
  auto net = rig::load_exported(stored_program());
  {
    const rig::NoGradEvaluation scope(net);
    EXPECT_EQ(net->freeze().get(), net.get());
  }
  net->train();
  net->submodule("blocks.0").train();
  for (const auto& layer : net->modules()) EXPECT_FALSE(layer->is_training());
  EXPECT_TRUE(same_state(net, twin));
  EXPECT_TRUE(close(logits_of(net), logits_of(twin)));
  EXPECT_FALSE(logits_of(net).requires_grad());
  EXPECT_THAT(net->method("forward").graph(),
              AllOf(HasSubstr("torchrig::fused_linear"), testing::Not(HasSubstr("batch_norm"))));
}

TEST(Frozen, RefusesEachKindOfWriteBeforeItHappens) {
  const TempFolder folder;
  auto net = rig::load_exported(stored_program())->freeze();
  const Tensor before = logits_of(net);
  Tensor weight = net->named_parameters()["blocks.0.fc.weight"];
  rig::save(net, folder / "model.safetensors");
  const std::vector<std::function<void()>> writes{
      [&] { weight.add_(1); },
      [&] { weight.data()[0].zero_(); },
      [&] { rig::state_dict(net)["blocks.0.norm.running_mean"].fill_(2); },
      [&] { at::mul_out(weight, weight, 2); },
      [&] {
        const c10::InferenceMode mode;
        weight.zero_();
      },
      [&] { std::async(std::launch::async, [&] { weight.zero_(); }).get(); },
      [&] { net->to(torch::kDouble); },
      [&] { rig::move_to(net, torch::kDouble); },
      [&] { rig::load(net, folder / "model.safetensors"); },
      [&] { net->parametrize("head.weight", [](const Tensor& w) { return w * 2; }); }};
  for (size_t i = 0; i < writes.size(); ++i) {
    EXPECT_THAT(writes[i], testing::ThrowsMessage<rig::Error>(HasSubstr("is frozen"))) << i;
    EXPECT_TRUE(same(logits_of(net), before)) << i;
  }
  weight.clone().add_(1);
  net = nullptr;
  weight.add_(1);
}

TEST(Frozen, InAPoolHasTheSameBitsColdAndWarmAndCanBeReplaced) {
  auto changed = rig::load_exported(stored_program());
  const Tensor expected = logits_of(rig::load_exported(stored_program())->freeze());
  changed->named_parameters()["blocks.1.fc.weight"].data().neg_();
  rig::ModelPool pool({.capacity_bytes = 1 << 20});
  const auto handle = pool.add(
      rig::load_exported(stored_program(), {.load_weights = false})->freeze(), stored_program());
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(same(handle(torch::arange(6)).toTensor(), expected));
  handle.replace(rig::state_dict(changed));
  EXPECT_TRUE(same(handle(torch::arange(6)).toTensor(), logits_of(changed->freeze())));
  EXPECT_FALSE(close(logits_of(changed), expected));
}

TEST(Frozen, MayBePartOfARunThatResumesWithItsValues) {
  const TempFolder folder;
  const auto resumes = [&](float factor) {
    auto teacher = rig::load_exported(stored_program());
    teacher->named_parameters()["head.weight"].data().mul_(factor);
    teacher->freeze();
    rig::Checkpoints checkpoints(folder / "run", teacher);
    const bool has_resumed = checkpoints.resume();
    checkpoints.save();
    return has_resumed;
  };
  EXPECT_FALSE(resumes(1));
  EXPECT_TRUE(resumes(1));
  EXPECT_THAT([&] { resumes(2); }, testing::ThrowsMessage<rig::Error>(HasSubstr("is frozen")));
}

TEST(Int8, ACastOfTheBytesIsAnError) {
  auto net = rig::load_exported(STORED_PROGRAMS "/int8-1.pt2");
  const Tensor tokens = torch::arange(15).view({3, 5});
  const Tensor before = net(tokens).toTensor();
  rig::move_to(net, torch::kDouble);
  EXPECT_TRUE(close(net(tokens).toTensor().to(torch::kFloat), before, 1e-3));
  net->to(torch::kFloat);
  EXPECT_THAT([&] { net(tokens); }, testing::ThrowsMessage<rig::Error>(HasSubstr("use move_to()")));
}

TEST(Compiled, AProgramThatIsNotFrozenSeesEachWrite) {
  const auto net = rig::load_exported(stored_program());
  net.ptr()->eval();
  for (int step = 0; step < 2; ++step) {
    const Tensor expected = logits_of(net);
    const at::NoGradGuard no_grad;
    EXPECT_TRUE(close(logits_of(net), expected));
    for (const auto& item : rig::state_dict(net)) item->mul_(2);
  }
}

TEST(Compiled, OnlyWithoutGradientsAutocastOrStockKernels) {
  const auto net = rig::load_exported(stored_program());
  EXPECT_FALSE(runs_compiled(net));
  const rig::Evaluation scope(net);
  EXPECT_TRUE(runs_compiled(net));
  {
    const Variable kernels("TORCHRIG_KERNELS", "stock");
    EXPECT_FALSE(runs_compiled(net));
  }
  {
    const rig::CpuTuning tuning({.fast_kernels = false});
    EXPECT_FALSE(runs_compiled(net));
  }
  const Warnings slow_precision;
  const rig::Autocast autocast(rig::parse_precision("bf16"));
  EXPECT_FALSE(runs_compiled(net));
}

}  // namespace
