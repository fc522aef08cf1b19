// What needs the sanitizers. The tests in Python beside this one compare the numbers.

#include "torchrig/c_api.h"

#include <malloc.h>

#include <thread>

#include <ATen/dlpack.h>

#include "tests/support/support.h"

// From the sanitizers' runtime, which has its own heap.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" __attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes();

namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, TORCHRIG_OK) << torchrig_last_error()

int64_t heap_in_use() {
  if (&__sanitizer_get_current_allocated_bytes != nullptr)
    return static_cast<int64_t>(__sanitizer_get_current_allocated_bytes());
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

class CApi : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(torchrig_model_load(kPath, nullptr, &model)); }
  void TearDown() override { ASSERT_OK(torchrig_model_free(model)); }

  /// The tokens' memory is gone by the time that the output is used.
  void call(std::vector<int64_t> tokens, uint32_t flags, torchrig_tensor*& output) const {
    const int64_t size = std::ssize(tokens);
    torchrig_tensor* input = nullptr;
    ASSERT_OK(
        torchrig_tensor_from_memory(tokens.data(), TORCHRIG_INT64, 1, &size, nullptr, &input));
    ASSERT_OK(torchrig_model_call(model, nullptr, &input, 1, &output, 1, flags));
    ASSERT_OK(torchrig_tensor_free(input));
  }

  static Tensor values_of(const torchrig_tensor* tensor) {
    const torchrig_tensor_info* info = nullptr;
    EXPECT_EQ(torchrig_tensor_describe(tensor, &info), TORCHRIG_OK);
    return torch::from_blob(const_cast<void*>(info->data), at::IntArrayRef(info->sizes, info->ndim))
        .clone();
  }

  /// The first rounds fill caches. A leak of one small block a round would pass the bound.
  static void expect_no_growth(int64_t rounds, const std::function<void()>& round) {
    for (int i = 0; i < 100; ++i) round();
    const int64_t before = heap_in_use();
    for (int64_t i = 0; i < rounds && !HasFailure(); ++i) round();
    EXPECT_LT(heap_in_use() - before, std::min<int64_t>(8 * rounds, 100'000));
  }

  static constexpr const char* kPath = STORED_PROGRAMS "/net-2.14.pt2";
  torchrig_model* model = nullptr;
};

TEST_F(CApi, CallsLeakNothing) {
  ASSERT_OK(torchrig_model_freeze(model));
  expect_no_growth(std::getenv("TORCHRIG_SLOW_TESTS") != nullptr ? 1'000'000 : 2000, [&] {
    torchrig_tensor* output = nullptr;
    call({1, 2, 3}, 0, output);
    ASSERT_OK(torchrig_tensor_free(output));
  });
}

TEST_F(CApi, TrainingErrorsAndDlpackLeakNothing) {
  torchrig_optimizer* optimizer = nullptr;
  ASSERT_OK(torchrig_optimizer_create(model, "adamw", R"({"max_grad_norm": 1})", &optimizer));
  expect_no_growth(500, [&] {
    torchrig_tensor* output = nullptr;
    call({1, 2, 3}, TORCHRIG_RECORD, output);
    DLManagedTensorVersioned* shared = nullptr;
    torchrig_tensor* target = nullptr;
    torchrig_tensor* loss = nullptr;
    ASSERT_OK(torchrig_tensor_to_dlpack(output, &shared));
    ASSERT_OK(torchrig_tensor_from_dlpack(shared, &target));
    ASSERT_EQ(torchrig_loss("huber", output, target, &loss), TORCHRIG_ERROR_USAGE);
    ASSERT_EQ(torchrig_model_call(model, nullptr, &target, 1, &loss, 1, 0), TORCHRIG_ERROR_USAGE);
    ASSERT_OK(torchrig_loss("mse", output, target, &loss));
    ASSERT_OK(torchrig_optimizer_zero_grad(optimizer));
    ASSERT_OK(torchrig_backward(&loss, nullptr, 1));
    ASSERT_OK(torchrig_optimizer_step(optimizer));
    for (torchrig_tensor* tensor : {output, target, loss}) ASSERT_OK(torchrig_tensor_free(tensor));
  });
  ASSERT_OK(torchrig_optimizer_free(optimizer));
}

TEST_F(CApi, HandlesOutliveWhatTheyCameFrom) {
  const TempFolder folder;
  torchrig_world* world = nullptr;
  torchrig_optimizer* optimizer = nullptr;
  torchrig_checkpoints* checkpoints = nullptr;
  torchrig_tensor* output = nullptr;
  torchrig_tensor* weight = nullptr;
  ASSERT_OK(torchrig_world_create(R"({"device": "cpu"})", &world));
  ASSERT_OK(torchrig_model_distribute(model, world, nullptr));
  ASSERT_OK(torchrig_optimizer_create(model, "sgd", nullptr, &optimizer));
  ASSERT_OK(
      torchrig_checkpoints_open((folder / "run").c_str(), model, optimizer, nullptr, &checkpoints));
  ASSERT_OK(torchrig_model_weight(model, "head.bias", &weight));
  call({4, 5, 6}, TORCHRIG_RECORD, output);
  const Tensor before = values_of(weight);
  ASSERT_OK(torchrig_world_free(world));
  ASSERT_OK(torchrig_model_free(std::exchange(model, nullptr)));

  ASSERT_OK(torchrig_backward(&output, &output, 1));
  ASSERT_OK(torchrig_optimizer_step(optimizer));
  ASSERT_OK(torchrig_optimizer_free(optimizer));
  ASSERT_OK(torchrig_checkpoints_save(checkpoints, 1));
  ASSERT_OK(torchrig_checkpoints_free(checkpoints));
  EXPECT_TRUE(close(values_of(weight), before - 1e-3 * values_of(output).sum(0)));
  ASSERT_OK(torchrig_tensor_free(weight));
  ASSERT_OK(torchrig_tensor_free(output));
}

TEST_F(CApi, ThreadsCallOneModelAndEachHasItsOwnMessage) {
  ASSERT_OK(torchrig_model_freeze(model));
  const auto net = rig::load_exported(kPath)->freeze();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int64_t own = 0; own < 4; ++own) {
    threads.emplace_back([&, own] {
      EXPECT_STREQ(torchrig_last_error(), "");
      const Tensor expected = net(torch::tensor({own, own + 1})).toTensor();
      const std::string name = "method" + std::to_string(own);
      const torchrig_signature* signature = nullptr;
      EXPECT_EQ(torchrig_model_signature(model, name.c_str(), &signature), TORCHRIG_ERROR_USAGE);
      for (int i = 0; i < 50; ++i) {
        torchrig_tensor* output = nullptr;
        call({own, own + 1}, 0, output);
        EXPECT_TRUE(same(values_of(output), expected));
        ASSERT_OK(torchrig_tensor_free(output));
      }
      EXPECT_THAT(torchrig_last_error(), HasSubstr(name));
    });
  }
}

#undef ASSERT_OK

}  // namespace
