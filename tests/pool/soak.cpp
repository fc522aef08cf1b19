// Switches among models from two threads while another trains, until its input ends.

#include <iostream>

#include "tests/pool/served.h"

int main() try {
  const TempFolder folder;
  rig::ModelPool pool({.capacity_bytes = 3 << 20});
  std::deque<Served> models;
  for (const char* ending : {".safetensors", ".pack", ".pt", ""}) {
    for (const int64_t layers : {3, 7, 16})
      models.emplace_back(pool, folder, models.size(), 256, layers, ending);
  }
  auto net = make_mlp(0);
  torch::optim::Adam adam(net->parameters());
  const auto step = [&](int64_t /*index*/) {
    adam.zero_grad();
    net->forward(torch::randn({4, 8})).square().mean().backward();
    adam.step();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  };
  auto training = pool.train(net, step, {.workspace_bytes = 2 << 20});
  auto input_ended = std::async(std::launch::async, [] { std::cin.ignore(INT32_MAX); });
  std::mt19937_64 random(0);
  while (input_ended.wait_for(std::chrono::milliseconds(40)) != std::future_status::ready) {
    const Served& other = models[random() % models.size()];
    auto answer = other.handle.submit(other.input);
    if (!models[random() % models.size()].answers() || !same(answer.get(), other.expected))
      throw rig::Error("a wrong answer");
  }
  training.stop();
  std::cout << pool.stats().loads << " loads, " << training.steps_done() << " training steps\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
