// Random mixes of parts, values, aliases and options end the same, whether or not they are broken.

#include <random>

#include "tests/support/support.h"

namespace {

constexpr int kMixSteps = 7;

struct MixedNet : nn::Module {
  Tensor forward(const Tensor& x) {
    return norm(second(first(x).tanh())) + target[0] + base[0].narrow(0, 0, 4);
  }
  nn::Linear first = register_module("first", nn::Linear(4, 4));
  nn::Linear second = register_module("second", nn::Linear(4, 4));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  Tensor target = register_parameter("target", torch::randn({4, 4}), false);
  // Large enough for share_unchanged.
  Tensor base = register_parameter("base", torch::randn({190, 190}), false);
};

std::unique_ptr<torch::optim::Optimizer> mixed_optimizer(uint64_t kind,
                                                         const std::vector<Tensor>& parameters) {
  namespace stock = torch::optim;
  if (kind == 0) return std::make_unique<stock::AdamW>(parameters, stock::AdamWOptions(0.02));
  if (kind == 1) return std::make_unique<stock::RMSprop>(parameters, stock::RMSpropOptions(0.01));
  return std::make_unique<stock::SGD>(parameters, stock::SGDOptions(0.05).momentum(0.9));
}

// Writes to tracked tensors, or binds them to the module's, to each other or to new memory.
void stir_aliases(std::vector<Tensor>& tracked, const MixedNet& net, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int i = 0; i < 3; ++i) {
    const size_t index = random() % 3;
    Tensor& tensor = tracked[index];
    const uint64_t action = index == 0 ? 0 : random() % 6;
    if (action == 0) tensor.mul_(0.5).add_(0.125);
    if (action == 1) tensor = net.first->weight.detach();
    if (action == 2) tensor = net.target.t();
    if (action == 3) tensor = tracked[0].t();
    if (action == 4) tensor = tracked[3 - index];
    if (action == 5) tensor = (tensor * 0.5) + net.second->weight.detach();
  }
}

// One job of the run that `mix` chooses. It goes on to step `end`, and returns all its state. Jobs
// after the first start from other values, and add their parts in another order. Job 0 never saves.
std::vector<Tensor> run_mix(uint64_t mix, const std::filesystem::path& folder, int job, int end) {
  std::mt19937_64 random(mix);
  const auto maybe = [&] { return random() % 2 == 0; };
  const uint64_t seed = std::max(job, 1);
  here::manual_seed(seed);
  rig::random_engine().seed(seed);

  const auto dtype = maybe() ? torch::kBFloat16 : torch::kFloat;
  MixedNet net;
  rig::move_to(net, dtype);
  net.to(here::device());
  if (maybe()) rig::tie(net, "second.weight", "first.weight");
  const bool has_late_group = maybe();
  net.first->bias.requires_grad_(!has_late_group);
  const Tensor loose = here::randn(4, dtype).requires_grad_();
  const bool has_loose = maybe();
  std::vector<Tensor> parameters = rig::parameters(net, rig::Only::Trainable);
  if (has_loose) parameters.push_back(loose);
  const auto stock = mixed_optimizer(random() % 3, parameters);
  const rig::OptimizerOptions wrapping{.fused = maybe(), .master_weights = maybe()};
  const auto wrapper =
      random() % 4 != 0 ? std::make_unique<rig::Optimizer>(*stock, wrapping) : nullptr;
  torch::optim::StepLR schedule(*stock, 3, 0.5);
  rig::Ema ema(net, 0.7, maybe() ? rig::Only::All : rig::Only::Trainable);
  auto loader = rig::make_loader(torch::arange(256.0).view({64, 4}).sin(),
                                 {.batch_size = 5, .shuffle = true, .seed = seed});

  int step = 0;
  std::vector<double> losses;
  std::string notes;
  const Tensor other_handle = here::randn({4, 4}, dtype);
  std::vector<Tensor> tracked{other_handle, other_handle + 1, other_handle + 2};
  stir_aliases(tracked, net, 100 * mix);

  rig::Checkpoints checkpoints(folder, {.keep = static_cast<int>(random() % 3),
                                        .background = maybe(),
                                        .best = {.metric = maybe() ? "loss" : ""},
                                        .share_unchanged = maybe()});
  const bool has_ema = maybe();
  const bool has_schedule = maybe();
  const bool has_loader = maybe();
  std::vector<std::function<void()>> additions{
      [&] { checkpoints.add("net", net); },
      [&] { wrapper ? checkpoints.add("steps", *wrapper) : checkpoints.add("steps", *stock); },
      [&] { checkpoints.track("step", step); },
      [&] { checkpoints.track("losses", losses); },
      [&] { checkpoints.track("notes", notes); },
      [&] { checkpoints.track("tracked", tracked); }};
  if (has_ema) additions.emplace_back([&] { checkpoints.add("average", ema); });
  if (has_schedule) additions.emplace_back([&] { checkpoints.add("schedule", schedule); });
  if (has_loader) additions.emplace_back([&] { checkpoints.add("batches", loader); });
  std::shuffle(additions.begin(), additions.end(), std::mt19937_64(mix + job));
  for (const auto& add : additions) add();
  EXPECT_EQ(checkpoints.resume(), job > 1);

  // A bit for each step. What came after a job's last save is lost, and done again.
  const uint64_t saves = random() | 2;
  while (step < end) {
    if (++step == 3 && has_late_group)
      stock->add_param_group(std::vector{net.first->bias.requires_grad_()});
    wrapper ? wrapper->zero_grad() : stock->zero_grad();
    const Tensor x = here::randn({5, 4}) + (has_loader ? *loader.begin() : here::zeros({5, 4}));
    const Tensor output = net.forward(x.to(dtype)) + tracked[1][0];
    const Tensor loss = (has_loose ? output * loose : output).sin().mean();
    loss.backward();
    wrapper ? wrapper->step() : static_cast<void>(stock->step());
    if (has_schedule) schedule.step();
    if (step % 2 == 0) net.target.copy_(net.second->weight.detach());
    stir_aliases(tracked, net, (100 * mix) + step);
    ema.update();
    losses.push_back(loss.item<double>());
    notes += static_cast<char>(rig::random_engine()());
    if (job > 0 && ((saves >> step) & 1) != 0) checkpoints.save({{"loss", losses.back()}});
  }

  std::vector<Tensor> state = rig::state_dict(net).values();
  state.insert(state.end(), tracked.begin(), tracked.end());
  state.insert(state.end(), {other_handle, torch::tensor(losses, torch::kDouble),
                             torch::tensor(std::vector<int64_t>(notes.begin(), notes.end()))});
  if (has_loose) state.push_back(loose);
  if (has_ema)
    std::ranges::copy(rig::state_dict(ema.averages()).values(), std::back_inserter(state));
  return state;
}

TEST(CheckpointMixes, EndBitIdenticalWhereverTheyAreBroken) {
  for (uint64_t mix = 0; mix < 40; ++mix) {
    SCOPED_TRACE(c10::str("mix ", mix));
    const TempFolder folder;
    const auto expected = run_mix(mix, folder / "unbroken", 0, kMixSteps);
    std::mt19937_64 random(~mix);
    for (const int job : {1, 2})
      run_mix(mix, folder / "broken", job, 1 + static_cast<int>(random() % (kMixSteps - 1)));
    const auto results = run_mix(mix, folder / "broken", 3, kMixSteps);
    ASSERT_EQ(results.size(), expected.size());
    for (size_t i = 0; i < results.size(); ++i) EXPECT_TRUE(same(results[i], expected[i])) << i;
  }
}

}  // namespace
