#include "tests/cpu/tuned.h"
#include "tests/pool/served.h"
#include "torchrig/core/environment.h"

namespace {

// Its table takes three transfers.
struct WordsImpl : nn::Module {
  Tensor forward(const Tensor& tokens) {
    return embed(tokens).matmul(embed->weight.slice(0, 0, 5).t());
  }
  nn::Embedding embed = register_module("embed", nn::Embedding(20'000, 256));
};
TORCH_MODULE(Words);

TEST(Pool, LooksUpAnEmbeddingsRowsBeforeItsTableArrives) {
  SKIP_ON_A_DEVICE("only the CPU reads rows from the source");
  const TempFolder folder;
  const Tensor tokens = torch::tensor({{19'999, 0, 7}, {7, 12'345, 1}});
  for (const std::string ending : {".safetensors", ".pack", ""}) {
    Words net;
    const Tensor rows = net->embed(tokens).detach();
    const Tensor expected = net(tokens).detach();
    const std::filesystem::path path = ending.empty() ? "" : folder / ("words" + ending);
    if (!ending.empty()) ending == ".pack" ? rig::write_pack(net, path) : rig::save(net, path);
    // A transfer waits until the lookup is done, or for so long that it must have been waited for.
    std::atomic<bool> holds = false;
    std::atomic<bool> was_waited_for = false;
    const auto hold = [&](auto&) {
      for (int i = 0; holds && i < 5000; ++i)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (holds.exchange(false)) was_waited_for = true;
    };
    rig::ModelPool pool({.capacity_bytes = 32 << 20}, {.before_transfer = hold, .poison = true});
    const auto model = pool.add(net, path);
    EXPECT_TRUE(same(model(tokens), expected));

    model.evict();
    holds = true;
    const auto [early, whole] = model.run([&](WordsImpl& words) {
      const Tensor looked_up = words.embed(tokens.to(torch::kInt));
      holds = false;
      return std::tuple(looked_up, words.forward(tokens));
    });
    EXPECT_FALSE(was_waited_for) << ending;
    EXPECT_TRUE(same(early, rows));
    EXPECT_TRUE(same(whole, expected));

    model.evict();
    EXPECT_THAT(error_of<c10::Error>([&] { return model(tokens + 1); }), HasSubstr("out of range"));
  }
}

TEST(Pool, NeverJoinsALateTableToAnotherVersionsWeights) {
  SKIP_ON_A_DEVICE("only the CPU reads rows from the source");
  const TempFolder folder;
  const Tensor tokens = torch::tensor({3, 19'000});
  const auto make = [&](const std::string& name) {
    nn::Sequential net(nn::Embedding(20'000, 256), nn::Linear(256, 2));
    rig::save(net, folder / name);
    return net;
  };
  const auto net = make("served.safetensors");
  const Tensor expected = make("next.safetensors")->forward(tokens).detach();
  std::atomic<bool> holds = false;
  const auto hold = [&, caller = std::this_thread::get_id()](auto&) {
    while (holds && std::this_thread::get_id() != caller) std::this_thread::yield();
  };
  rig::ModelPool pool({.capacity_bytes = 32 << 20}, {.before_transfer = hold});
  const auto model = pool.add(net, folder / "served.safetensors");
  model(tokens);
  model.evict();
  {
    const Threads all_cores(
        rig::detail::usable_cores());  // The calling thread then copies what it needs itself.
    holds = true;
    model(tokens);
  }
  std::fstream(folder / "served.safetensors")
      << std::ifstream(folder / "next.safetensors").rdbuf() << std::flush;
  holds = false;
  // This waits for the table. It meets the error, unless that came first and it loads afresh.
  error_of([&] { model.pin(); });
  EXPECT_TRUE(same(model(tokens), expected));
}

}  // namespace
