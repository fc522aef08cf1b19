// What a pool does with models that change, are many, or are called at once.

#include <latch>

#include <torch/csrc/jit/passes/freeze_module.h>

#include "tests/pool/served.h"

namespace {

using namespace std::chrono_literals;

struct Remembering : nn::Module {
  Remembering() { Module::to(here::device()); }
  Tensor forward(const Tensor& x) {
    cache.add_(x);
    gain.data().mul_(2);
    const Tensor h = body->forward(x);
    const Tensor result = h + cache.sum() + gain + calls;
    if (here::is_cpu()) ++*calls.data_ptr<float>();
    return result;
  }
  Tensor cache = register_buffer("cache", torch::zeros({3, 8}));
  Tensor calls = register_buffer("calls", torch::zeros(1));
  Tensor gain = register_parameter("gain", torch::ones(1), false);
  nn::Sequential body = register_module("body", make_mlp(0, 64, 4));
};

TEST(Pool, KeepsWhatAModelWritesToItself) {
  const TempFolder folder;
  rig::write_pack(Remembering(), folder / "a.pack");
  const Tensor x = here::ones({3, 8});
  for (const std::filesystem::path& path : {folder / "a.pack", std::filesystem::path()}) {
    for (const bool maps : {false, true}) {
      rig::ModelPool pool(
          {.device = here::device(), .capacity_bytes = 1 << 20, .map_cached_files = maps},
          {.poison = true});
      Remembering twin;
      const auto model = pool.add(std::make_shared<Remembering>(), path);
      for (int i = 0; i < 4; ++i, model.evict()) EXPECT_TRUE(same(model(x), twin.forward(x)));
    }
  }
}

TEST(Pool, KeepsAnUpdateThroughDataOfAModelThatIsResident) {
  if (!here::is_cpu()) GTEST_SKIP() << "it needs the CPU";
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const auto model = pool.add(make_mlp(0));
  const Tensor x = here::ones({1, 8});
  for (int i = 0; i < 3; ++i) model(x);
  model.run([](auto& net) { net.parameters()[0].data().mul_(2); });
  const Tensor updated = model(x);
  model.evict();
  EXPECT_TRUE(same(model(x), updated));
}

TEST(Pool, KeepsWritesWithinAStreamedCallAndToAResizedBuffer) {
  Bag net;
  const auto body = net.register_module("body", make_mlp(0, 64, 4));
  const Tensor first = net.register_buffer("first", here::zeros({3, 8}));
  const Tensor grown = net.register_buffer("grown", here::ones(1));
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 18'000}, {.poison = true});
  const auto model = pool.add(net);
  for (int i = 1; i < 4; ++i, model.evict()) {
    const Tensor sum = model.run([&](Bag&) {
      first.add_(1);
      if (here::is_cpu()) grown.resize_(i + 1)[i] = 1;
      body->forward(first);
      return first.mean() + grown.sum();
    });
    EXPECT_EQ(sum.item<float>(), here::is_cpu() ? (2 * i) + 1 : i + 1);
  }
}

TEST(Pool, GivesAModuleWithoutAFileItsWeightsBack) {
  const auto net = std::make_shared<Remembering>();
  Remembering twin;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, {.poison = true});
  EXPECT_TRUE(same(pool.add(net)(here::ones({3, 8})), twin.forward(here::ones({3, 8}))));
  EXPECT_TRUE(same_state(net, twin));
  EXPECT_TRUE(same(pool.add(net)(here::ones({3, 8})), twin.forward(here::ones({3, 8}))));
}

TEST(Pool, NeverMixesTwoVersionsOfAFileThatIsRewritten) {
  const TempFolder folder;
  rig::write_pack(make_mlp(1, 64, 3), folder / "other.pack");
  for (const auto& [capacity, maps] : {std::pair(17'000, false), {1 << 20, here::is_cpu()}}) {
    if (capacity > 17'000 && !maps) continue;
    rig::ModelPool pool(
        {.device = here::device(), .capacity_bytes = capacity, .map_cached_files = maps});
    const Served model(pool, folder, 0, 64, 3, ".pack");
    EXPECT_TRUE(model.answers());
    model.handle.evict();
    std::this_thread::sleep_for(20ms);
    const auto rewrite_midway = [&](nn::SequentialImpl& net) {
      net[0]->as<nn::Linear>()->forward(model.input);
      std::ofstream(model.path) << std::ifstream(folder / "other.pack").rdbuf();
      return net.forward(model.input);
    };
    EXPECT_THAT(error_of([&] { model.handle.run(rewrite_midway); }),
                testing::ContainsRegex("rewritten|truncated"));
    auto other = make_mlp(1, 64, 3);
    EXPECT_TRUE(same(model.handle(model.input), other->forward(model.input)));
  }
}

TEST(Pool, RefusesAFrozenModule) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  torch::jit::Module script = make_script(0);
  script.eval();
  EXPECT_THAT(error_of([&] { pool.add(torch::jit::freeze_module(script)); }),
              HasSubstr("as after freezing"));
}

TEST(Pool, StopsTrainingWhileARequestRuns) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const Served model(pool, folder, 0);
  auto learner = make_mlp(1);
  std::latch in_step(1);
  std::latch in_request(1);
  auto task = pool.train(learner, [&](int64_t) {
    in_step.count_down();
    in_request.wait();
    for (int i = 0; i < 1000; ++i) learner->forward(model.input);
  });
  in_step.wait();
  model.handle.run([&](auto&) {
    in_request.count_down();
    task.stop();
  });
  EXPECT_EQ(task.steps_done(), 1);
}

TEST(Pool, AWaitForASubmittedCallInsideAnotherWorksOrIsAnError) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 2 * Served::kBytes});
  const Served a(pool, folder, 0);
  const Served b(pool, folder, 1);
  EXPECT_TRUE(
      same(a.handle.run([&](auto&) { return b.handle.submit(b.input).get(); }), b.expected));
  EXPECT_THAT(error_of([&] { a.handle.run([&](auto&) { a.handle.submit(a.input).get(); }); }),
              HasSubstr("cannot start"));
  EXPECT_TRUE(
      same(a.handle.run([&](auto&) { return a.handle.submit(a.input); }).get(), a.expected));
}

TEST(Pool, HoldsFewDescriptorsForManyFiles) {
  const TempFolder folder;
  const auto descriptors = [] {
    const std::filesystem::directory_iterator open("/proc/self/fd");
    return std::distance(begin(open), end(open));
  };
  rig::ModelPool pool(
      {.device = here::device(), .capacity_bytes = 200 * 2048, .map_cached_files = true});
  const int64_t before = descriptors();
  std::deque<Served> models;
  for (uint64_t seed = 0; seed < 300; ++seed)
    models.emplace_back(pool, folder, seed, 4, 1, seed < 2 ? ".safetensors" : ".pack");
  for (const Served& model : models) EXPECT_TRUE(model.answers());
  EXPECT_LE(descriptors(), before + 140);
  rig::save(make_mlp(1, 4, 1), models[0].path);
  EXPECT_TRUE(same(models[0].handle(models[0].input), models[1].expected));
}

// Its calls end only when they are let through.
struct Gated : nn::Module {
  explicit Gated(std::latch& latch) : gate(latch) {}
  int forward(int number) {
    if (number >= 0) gate.arrive_and_wait();
    return number;
  }
  std::latch& gate;
  Tensor weight = register_parameter("weight", here::ones(1));
};

TEST(Pool, ALongQueueBlocksNoOtherModel) {
  const TempFolder folder;
  std::latch gate(2);
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20, .workers = 2});
  const auto slow = pool.add(std::make_shared<Gated>(gate));
  const Served quick(pool, folder, 0);
  std::vector<std::future<int>> queued;
  for (int i = 0; i > -5; --i) queued.push_back(slow.submit(i));
  EXPECT_TRUE(same(quick.handle.submit(quick.input).get(), quick.expected));
  gate.count_down();
  EXPECT_EQ(queued.back().get(), -4);
}

TEST(Pool, RunsAConcurrentModelOnSeveralThreadsAtOnce) {
  std::latch gate(3);
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20, .workers = 2});
  const auto model = pool.add(std::make_shared<Gated>(gate), "", {.concurrent = true});
  model.run([](Gated& net) { return net.weight.sum(); });
  auto first = model.submit(1);
  auto second = model.submit(2);
  EXPECT_EQ(model(3) + first.get() + second.get(), 6);
}

TEST(Pool, ReplacesWeightsBetweenCallsAndCountsForEachModel) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, {.poison = true});
  const Served a(pool, folder, 0);
  const Served b(pool, folder, 1);
  const Tensor during = a.handle.run([&](nn::SequentialImpl& net) {
    a.handle.replace(b.path);
    return net.forward(a.input);
  });
  EXPECT_TRUE(same(during, a.expected));
  EXPECT_TRUE(same(a.handle(a.input), b.expected));
  EXPECT_THAT(error_of([&] { a.handle.replace(rig::state_dict(make_mlp(0))); }),
              HasSubstr("shape"));
  EXPECT_THAT(error_of([&] { a.handle.replace(a.path, {.skip = {"0"}}); }),
              HasSubstr("needs all weights"));
  a.handle.pin();
  EXPECT_TRUE(same(a.handle(a.input), b.expected));
  a.handle.replace(rig::state_dict(make_mlp(0, 64, 3)));
  EXPECT_TRUE(a.answers());
  EXPECT_TRUE(b.answers());
  const rig::PoolStats own = a.handle.stats();
  EXPECT_EQ(std::tuple(own.hits, own.loads, own.evictions, own.bytes_in_use),
            std::tuple(1, 3, 2, Served::kBytes));
  EXPECT_EQ(pool.stats().loads, 4);
}

}  // namespace
