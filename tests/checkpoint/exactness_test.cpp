// Whatever save() accepts, resume() restores, and a resume() that fails changes nothing.

#include <random>

#include "tests/support/support.h"
#include "torchrig/checkpoint/tracked_value.h"

namespace {

using Program = std::function<std::vector<Tensor>(const std::filesystem::path&, int64_t steps)>;

// `program` resumes, goes on to that many steps, and returns its state.
void expect_exact_resumes(const Program& program) {
  const TempFolder folder;
  const auto expected = program(folder / "unbroken", 6);
  for (const int64_t steps : {1, 3, 4}) program(folder / "broken", steps);
  const auto results = program(folder / "broken", 6);
  ASSERT_EQ(results.size(), expected.size());
  for (size_t i = 0; i < results.size(); ++i) EXPECT_TRUE(same(results[i], expected[i])) << i;
}

TEST(Checkpoints, RestoreLongListsAnyTextAndTheOrderOfKeys) {
  const TempFolder folder;
  std::tuple values{std::vector(100'000, 0.37F), std::vector<uint64_t>(100, UINT64_MAX),
                    std::string("\xff\0b", 3), std::string(5000, 'x')};
  std::get<0>(values)[5] = INFINITY;
  const auto expected = values;
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const int key : {10, 9, 11}) dict.insert(key, key);
  std::vector<int64_t> keys;
  rig::Checkpoints checkpoints(folder / "run");
  int count = 0;
  std::apply([&](auto&... value) { (checkpoints.track(std::to_string(count++), value), ...); },
             values);
  checkpoints.track(
      "dict", [&] { return dict; },
      [&](const c10::IValue& saved) {
        for (const auto& entry : saved.toGenericDict()) keys.push_back(entry.key().toInt());
      });
  checkpoints.save();
  EXPECT_LT(std::filesystem::file_size(folder / "run/checkpoint-000001/state.json"), 4000);
  values = {};
  checkpoints.resume();
  EXPECT_TRUE(values == expected);
  EXPECT_THAT(keys, ElementsAre(10, 9, 11));
}

TEST(Checkpoints, RefuseToSaveWhatTheyCouldNotResume) {
  const TempFolder folder;
  c10::IValue value = 1;
  rig::Checkpoints checkpoints(folder / "run", {.keep = 1});
  checkpoints.track(
      "deep", [&] { return value; }, [&](const c10::IValue& saved) { value = saved; });
  checkpoints.save();
  for (int i = 0; i < 200; ++i) value = c10::ivalue::Tuple::create(value);
  EXPECT_THAT(error_of([&] { checkpoints.save(); }), HasSubstr("could not be resumed"));
  EXPECT_TRUE(checkpoints.resume());
  EXPECT_TRUE(value.isInt());
}

// Tracked tensors start on a weight, on each other or on a constant, and are then written to or
// bound anew, at random.
TEST(Checkpoints, KeepTheAliasesOfTrackedTensors) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    expect_exact_resumes([&](const std::filesystem::path& folder, int64_t steps) {
      here::manual_seed(0);
      const auto net = here::placed(nn::Linear(3, 3));
      const Tensor constant = here::randn({3, 3});
      std::vector<Tensor> tracked{here::ones({3, 3}), here::zeros({3, 3}), constant};
      const Tensor other_handle = tracked[0];
      const auto act = [&](uint64_t moment) {
        std::mt19937_64 random((100 * seed) + moment);
        for (int i = 0; i < 3; ++i) {
          const size_t index = random() % 3;
          Tensor& tensor = tracked[index];
          // What happens to memory that nothing known is on cannot be saved.
          const bool is_known = index > 0 && !tensor.is_same(constant);
          switch (random() % 5) {
            case 0:
              if (index > 0) tensor = net->weight.detach();
              break;
            case 1:
              if (index > 0) tensor = random() % 2 == 0 ? tracked[0].t() : tracked[0];
              break;
            case 2:
              if (index > 0) tensor = (0.9 * tensor) + net->weight.detach();
              break;
            case 3:
              if (is_known || index == 0) tensor.mul_(0.7).add_(constant);
              break;
            default:
              net->weight.detach().add_(tensor.clone(), 0.1);
          }
        }
      };
      act(0);
      int64_t step = 0;
      rig::Checkpoints checkpoints(folder, net);
      checkpoints.track("step", step);
      checkpoints.track("tracked", tracked);
      checkpoints.resume();
      while (step < steps) act(++step);
      checkpoints.save();
      return std::vector{net->weight.detach(), tracked[0], tracked[1],
                         tracked[2],           constant,   other_handle};
    });
  }
}

TEST(Checkpoints, RestoreATensorInPlaceBehindALaterAliasAndAGap) {
  expect_exact_resumes([](const std::filesystem::path& folder, int64_t steps) {
    const Tensor other_handle = here::zeros({2});
    Tensor best;
    std::vector<Tensor> list{Tensor(), other_handle};
    int64_t step = 0;
    rig::Checkpoints checkpoints(folder);
    checkpoints.track("best", best);
    checkpoints.track("list", list);
    checkpoints.track("step", step);
    checkpoints.resume();
    for (; step < steps; ++step) {
      if (step == 0) best = list[1];
      list[0] = list[1].add_(1) * 2;
    }
    checkpoints.save();
    return std::vector{best, list[0], other_handle};
  });
}

TEST(Checkpoints, WithoutBindingsAnOptimisedTensorIsRestoredInPlaceAndAnAliasIsNot) {
  rig::detail::Parts parts;
  const Tensor weight = torch::zeros(2).requires_grad_();
  torch::optim::SGD sgd({weight}, 0.1);
  parts.emplace("optimizer", rig::detail::checkpoint_part(sgd));
  for (const bool is_alias : {true, false}) {
    Tensor tracked = is_alias ? weight.detach() : weight;
    const rig::detail::TrackedValue value(
        "x",
        {.kind = "value",
         .get = [&] { return tracked; },
         .set = [&](const c10::IValue& saved) { tracked = saved.toTensor(); }},
        true);
    rig::detail::Owners owners{rig::detail::RunTensors(parts)};
    value.restore(torch::ones(2), nullptr, owners, nullptr);
    EXPECT_TRUE(same(tracked, torch::ones(2)));
    EXPECT_TRUE(same(weight, torch::full(2, is_alias ? 0.0 : 1.0)));
  }
}

struct Growing : nn::Module {
  Tensor forward(const Tensor& x) {
    if (mean.numel() == 0) mean.set_data(torch::zeros_like(x[0]));
    mean.lerp_(x.mean(0), 0.5);
    return late(early(x - mean));
  }
  nn::Linear early = register_module("early", nn::Linear(4, 4));
  nn::Linear late = register_module("late", nn::Linear(4, 1));
  Tensor mean = register_buffer("mean", torch::empty(0));
};

TEST(Checkpoints, RestoreLooseTensorsLateGroupsAndBuffersThatTookAShape) {
  expect_exact_resumes([](const std::filesystem::path& folder, int64_t steps) {
    here::manual_seed(0);
    Growing net;
    net.to(here::device());
    for (const Tensor& p : net.early->parameters()) p.requires_grad_(false);
    const Tensor log_alpha = here::zeros({1}).requires_grad_();
    torch::optim::Adam adam(std::vector{net.late->weight, log_alpha}, 0.1);
    rig::Optimizer optimizer(adam);
    int64_t step = 0;
    rig::Checkpoints checkpoints(folder, net, optimizer);
    checkpoints.track("step", step);
    checkpoints.resume();
    for (; step < steps; ++step) {
      if (step == 2) {
        net.early->weight.requires_grad_();
        adam.add_param_group(
            {{net.early->weight}, std::make_unique<torch::optim::AdamOptions>(0.03)});
      }
      optimizer.zero_grad();
      (net.forward(here::randn({5, 4})).square().mean() * log_alpha.exp()).backward();
      optimizer.step();
    }
    checkpoints.save();
    return std::vector{net.early->weight.detach(), net.late->weight.detach(), net.mean,
                       log_alpha.detach()};
  });
}

TEST(Checkpoints, RestoreSparseTensors) {
  SKIP_ON_A_DEVICE("it is the same code there");
  for (const auto layout : {torch::kSparse, torch::kSparseCsr, at::kSparseCsc}) {
    const TempFolder folder;
    const Tensor dense = torch::tensor({0., 2., 0., 3.}).view({2, 2});
    for (const bool resumes : {false, true}) {
      nn::Module net;
      const Tensor buffer =
          net.register_buffer("adjacency", (dense * (resumes ? 0 : 1)).to_sparse(layout));
      Tensor tracked = resumes ? Tensor() : dense.to_sparse(layout);
      rig::Checkpoints checkpoints(folder / "run", {.background = true}, net);
      checkpoints.track("tracked", tracked);
      if (!checkpoints.resume()) checkpoints.save();
      EXPECT_EQ(tracked.layout(), layout);
      EXPECT_TRUE(same(buffer.to_dense(), dense));
      EXPECT_TRUE(same(tracked.to_dense(), dense));
    }
  }
}

TEST(Checkpoints, AResumeThatFailsChangesNothing) {
  const TempFolder folder;
  // Returns the run's state after one more step.
  const auto run = [&](const std::string& fault, bool saves, bool resumes) {
    auto net = make_mlp(saves ? 0 : 1);
    auto other = make_mlp(2, fault == "shape" ? 5 : 16);
    std::unique_ptr<torch::optim::Optimizer> second =
        std::make_unique<torch::optim::Adam>(other->parameters());
    if (fault == "class") second = std::make_unique<torch::optim::SGD>(other->parameters(), 0.1);
    torch::optim::AdamW adamw(net->parameters(), saves ? 0.1 : 0.2);
    rig::Optimizer optimizer(adamw, {.precision = rig::Precision::Float16,
                                     .loss_scale = {.initial = saves ? 2.0 : 4.0}});
    auto loader =
        rig::make_loader(torch::arange(64.0).view({8, 8}), {.batch_size = 1, .shuffle = true});
    Tensor sum = here::zeros({1, 2});
    std::string text;
    int64_t number = saves ? 7 : 0;
    rig::Checkpoints checkpoints(folder / "run", net, other, optimizer, *second, loader);
    checkpoints.track("a", sum);
    fault == "type" ? checkpoints.track("b", text) : checkpoints.track("b", number);
    checkpoints.track(
        "c", [&] { return number; },
        [&](const c10::IValue& saved) {
          if (fault == "function" && saved.toInt() == 7) throw std::domain_error("not that");
        });
    const auto step = [&] {
      optimizer.zero_grad();
      const Tensor output = net->forward(*loader.begin() + here::randn({1}));
      sum.add_(output.detach());
      optimizer.scale_loss(output.sum()).backward();
      optimizer.step();
    };
    step();
    if (saves) checkpoints.save();
    if (resumes) {
      const Warnings warnings;
      EXPECT_ANY_THROW(checkpoints.resume());
      EXPECT_THAT(warnings.seen, IsEmpty());
    }
    step();
    return torch::cat(
        {net->parameters()[0].detach().flatten(), sum[0] + optimizer.loss_scale() + number});
  };
  run("", true, false);
  for (const std::string fault : {"shape", "class", "type", "function"})
    EXPECT_TRUE(same(run(fault, false, true), run(fault, false, false))) << fault;
}

TEST(Checkpoints, KeepingAllNumbersPastOneThatWasCopiedIn) {
  const TempFolder folder;
  rig::Checkpoints checkpoints(folder / "run", {.keep = 0});
  checkpoints.save();
  std::filesystem::copy(folder / "run/checkpoint-000001", folder / "run/checkpoint-000002");
  checkpoints.save();
  checkpoints.save();
  for (const char* name : {"1", "2", "3", "4"})
    EXPECT_TRUE(
        std::filesystem::exists(folder / c10::str("run/checkpoint-00000", name, "/state.json")));
}

}  // namespace
