#pragma once

#include <thread>

#include "tests/support/support.h"
#include "torchrig/pool/copy_route.h"

/// An MLP in a pool, and what it should answer.
struct Served {
  Served(rig::ModelPool& pool, const TempFolder& folder, uint64_t seed, int64_t width = 64,
         int64_t layers = 3, const std::string& ending = ".safetensors",
         const rig::ModelOptions& options = {})
      : path(ending.empty() ? "" : folder / (std::to_string(seed) + ending)),
        net(make_mlp(seed, width, layers)),
        expected(net->forward(input).detach()),
        handle(add(pool, ending, options)) {}

  rig::ModelHandle<nn::SequentialImpl> add(rig::ModelPool& pool, const std::string& ending,
                                           const rig::ModelOptions& options) const {
    if (ending == ".pack") rig::write_pack(net, path);
    if (ending != ".pack" && !ending.empty()) rig::save(net, path);
    return pool.add(net, path, options);
  }

  testing::AssertionResult answers() const { return same(handle(input), expected); }

  /// The arena bytes of the default size.
  static constexpr int64_t kBytes = 37376;

  Tensor input = here::arange(24.0).view({3, 8}).cos();
  std::filesystem::path path;
  nn::Sequential net;
  Tensor expected;
  rig::ModelHandle<nn::SequentialImpl> handle;
};

/// Models of every source and size, one too large for the pool, called at random from four threads.
inline void switch_at_random(const rig::detail::PoolHooks& hooks, int calls,
                             const rig::PoolOptions& options = {}) {
  const TempFolder folder;
  rig::PoolOptions sized = options;
  sized.device = here::device();
  sized.capacity_bytes = 3 * Served::kBytes;
  rig::ModelPool pool(sized, hooks);
  std::deque<Served> models;
  for (const char* ending : {".safetensors", ".pack", ".pt", ""}) {
    models.emplace_back(pool, folder, models.size(), 64, 3, ending);
    models.emplace_back(pool, folder, models.size(), 40, 1 + models.size(), ending,
                        rig::ModelOptions{.pipelined = models.size() != 3, .concurrent = true});
  }
  models.emplace_back(pool, folder, 98, 64, 12, ".pack");
  models.emplace_back(pool, folder, 99, 64, 12, "");
  std::atomic<int> answered = 0;
  std::deque<std::jthread> threads;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937_64 random(seed);
      for (int i = 0; i < calls / 4; ++i) {
        const Served& model = models[random() % models.size()];
        try {
          switch (random() % 12) {
            case 0:
              model.handle.evict();
              break;
            case 1:
              model.handle.prefetch();
              break;
            case 2:
              models[1].handle.pin();
              break;
            case 3:
              models[1].handle.unpin();
              break;
            default:
              EXPECT_TRUE(model.answers());
              ++answered;
          }
        } catch (const std::ios_base::failure& error) {
          EXPECT_THAT(error.what(), HasSubstr("injected"));
        }
      }
    });
  }
  threads.clear();
  EXPECT_GT(answered, calls / 3);
  EXPECT_GT(pool.stats().evictions, calls / 10);
  models.clear();
  EXPECT_EQ(pool.stats().bytes_in_use, 0);
}
