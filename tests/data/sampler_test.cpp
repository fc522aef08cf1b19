#include "tests/support/support.h"

namespace sampling {

using Rows = std::vector<std::vector<int64_t>>;

std::vector<int64_t> numbers(const Tensor& tensor) {
  const Tensor flat = tensor.cpu().flatten().contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

template <typename Loader>
Rows take(Loader&& loader, size_t most = SIZE_MAX) {
  Rows rows;
  for (const Tensor& batch : loader) {
    rows.push_back(numbers(batch));
    if (rows.size() == most) break;
  }
  return rows;
}

std::vector<int64_t> joined(const Rows& rows) {
  std::vector<int64_t> all;
  for (const auto& row : rows) all.insert(all.end(), row.begin(), row.end());
  return all;
}

TEST(Loader, AWeightedSamplerDrawsInProportion) {
  const Tensor weights = torch::tensor({0.0, 1.0, 3.0, 0.0});
  const auto with = [&](int workers) {
    return rig::make_loader(torch::arange(4),
                            {.batch_size = 500,
                             .workers = workers,
                             .seed = 1,
                             .sampler = rig::weighted_sampler(weights, {.draws = 4000})});
  };
  auto loader = with(0);
  EXPECT_EQ(loader.size(), 8);
  const std::vector<int64_t> drawn = joined(take(loader));
  EXPECT_NEAR(std::ranges::count(drawn, 2), 3000, 120);
  EXPECT_EQ(std::ranges::count(drawn, 1) + std::ranges::count(drawn, 2), 4000);
  EXPECT_EQ(joined(take(with(3))), drawn);
  EXPECT_NE(joined(take(loader)), drawn);

  const auto once = [&](const Tensor& given, int64_t draws) {
    return joined(take(rig::make_loader(
        torch::arange(4),
        {.sampler = rig::weighted_sampler(given, {.draws = draws, .replacement = false})})));
  };
  EXPECT_THAT(once(weights, 2), testing::UnorderedElementsAre(1, 2));
  EXPECT_THAT(once(torch::tensor({1e-9, 1e9, 1e-20, 1.0}), 4), ElementsAre(1, 3, 0, 2));
  EXPECT_THAT(error_of([&] { once(weights, 3); }), HasSubstr("there are 2"));
  EXPECT_THAT(error_of([&] { once(weights - 1, 1); }), HasSubstr("not negative"));
  EXPECT_THAT(error_of([&] { once(torch::ones(5), 1); }), HasSubstr("has 4 samples"));
}

TEST(Loader, BatchesByLengthKeepToTheirBudget) {
  std::vector<Tensor> texts;
  std::vector<int64_t> lengths;
  texts.reserve(300);
  for (int64_t i = 0; i < 300; ++i)
    texts.push_back(torch::full(lengths.emplace_back(1 + (i * 37 % 40)), i + 1));
  const auto pad = [](const std::vector<Tensor>& samples) {
    return nn::utils::rnn::pad_sequence(samples, true);
  };
  auto loader = rig::make_loader(
      texts, pad, {.shuffle = true, .workers = 2, .sampler = rig::length_sampler(lengths, 128)});
  std::array<Rows, 2> epochs;
  for (Rows& firsts : epochs) {
    int64_t padded = 0;
    for (const Tensor& batch : loader) {
      EXPECT_EQ(batch.device(), here::device());
      EXPECT_LE(batch.numel(), 128);
      padded += batch.numel();
      firsts.push_back(numbers(batch.select(1, 0)));
    }
    EXPECT_THAT(joined(firsts), testing::WhenSorted(numbers(torch::arange(1, 301))));
    EXPECT_LT(padded, 1.1 * std::reduce(lengths.begin(), lengths.end()));
  }
  EXPECT_NE(epochs[0], epochs[1]);
  EXPECT_THAT(error_of([&] {
                rig::make_loader(texts, pad, {.sampler = rig::length_sampler(lengths, 39)}).begin();
              }),
              HasSubstr("has the length 40"));
  EXPECT_THAT(error_of([&] {
                rig::make_loader(texts, pad,
                                 {.batch_size = 2, .sampler = rig::length_sampler(lengths, 99)});
              }),
              HasSubstr("batch_size"));
}

TEST(Loader, ASamplersEpochResumesAlthoughItsWeightsHaveChanged) {
  const TempFolder folder;
  const Tensor weights = torch::ones(50);
  const auto make = [&] {
    return rig::make_loader(
        torch::arange(50), {.batch_size = 4, .seed = 3, .sampler = rig::weighted_sampler(weights)});
  };
  auto first = make();
  take(first, 5);
  weights.slice(0, 1).zero_();
  rig::Checkpoints(folder / "run", first).save();
  auto second = make();
  EXPECT_TRUE(rig::Checkpoints(folder / "run", second).resume());
  EXPECT_EQ(second.remaining(), 8);
  auto plain = rig::make_loader(torch::arange(50));
  EXPECT_THAT(error_of([&] { plain.load_state_dict(first.state_dict()); }), HasSubstr("sampler"));
  EXPECT_EQ(take(second), take(first));
  EXPECT_THAT(joined(take(second)), testing::Each(0));
}

TEST(Loader, ASamplerOfOnesOwnIsChecked) {
  const auto with = [](const auto& chosen) {
    return take(
        rig::make_loader(torch::arange(5), {.sampler = [=](const rig::Epoch&) { return chosen; }}));
  };
  EXPECT_EQ(with(rig::Sampler::Order{4, 4, 0}), (Rows{{4}, {4}, {0}}));
  EXPECT_EQ(with(rig::Sampler::Batches{{1, 2}, {0}}), (Rows{{1, 2}, {0}}));
  EXPECT_THAT(error_of([&] { with(rig::Sampler::Order{5}); }), HasSubstr("sample 5"));
  EXPECT_THAT(error_of([&] { with(rig::Sampler::Order{}); }), HasSubstr("too few"));
  EXPECT_THAT(error_of([&] { with(rig::Sampler::Batches{{1}, {}}); }), HasSubstr("empty batch"));
}

TEST(Loader, ADatasetGrowsBetweenEpochs) {
  const auto buffer = std::make_shared<std::vector<int64_t>>();
  const auto make = [&](bool grows) {
    return rig::make_loader(
        buffer, [](const std::vector<int64_t>& samples) { return torch::tensor(samples); },
        {.batch_size = 2, .shuffle = true, .workers = 0, .seed = 5, .grows = grows});
  };
  auto loader = make(true);
  EXPECT_THAT(error_of([&] { loader.begin(); }), HasSubstr("0 samples"));
  *buffer = {0, 1, 2};
  auto fixed = make(false);
  EXPECT_THAT(joined(take(loader)), testing::UnorderedElementsAre(0, 1, 2));
  *buffer = {0, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ(loader.size(), 4);
  take(loader, 1);
  buffer->push_back(7);

  auto resumed = make(true);
  const std::vector<int64_t> saved = std::exchange(*buffer, {});
  resumed.load_state_dict(loader.state_dict());
  EXPECT_THAT(error_of([&] { resumed.begin(); }), HasSubstr("Restore the dataset"));
  *buffer = saved;
  const Rows rest = take(loader);
  EXPECT_EQ(joined(rest).size(), 5);
  EXPECT_EQ(take(resumed), rest);
  EXPECT_EQ(joined(take(resumed)).size(), 8);

  EXPECT_THAT(error_of([&] { return take(fixed); }), HasSubstr("LoaderOptions::grows"));
}

struct Shown {
  Tensor tokens;
  std::optional<Tensor> mask;
  Tensor lengths;
  std::vector<std::filesystem::path> sources;
};
auto device_parts(Shown& batch) {
  return std::tie(batch.tokens, batch.mask, batch.sources);
}

struct Hidden {
  Tensor tokens;
};

TEST(Loader, ATypeOfOnesOwnReachesTheDeviceOrIsWarnedOf) {
  const torch::Device device = here::is_cpu() ? torch::kMeta : here::device();
  const Warnings warnings;
  const auto shown = [](const std::vector<int>&) {
    return Shown{torch::ones(1), torch::ones(1), torch::ones(1), {"a/b"}};
  };
  const Shown batch = *rig::make_loader(std::vector{0}, shown, {.device = device}).begin();
  EXPECT_EQ(batch.tokens.device(), device);
  EXPECT_EQ(batch.mask.value_or(torch::ones(1)).device(), device);
  EXPECT_TRUE(batch.lengths.is_cpu());
  const auto hidden = [](const std::vector<int>&) { return Hidden{torch::ones(1)}; };
  rig::make_loader(std::vector{0}, hidden, {.device = torch::kCPU}).begin();
  EXPECT_THAT(warnings.seen, IsEmpty());
  rig::make_loader(std::vector{0}, hidden, {.device = device}).begin();
  EXPECT_THAT(warnings.seen, ElementsAre(AllOf(HasSubstr("Hidden"), HasSubstr("device_parts"))));
  struct Masked : torch::data::Example<> {
    Tensor mask;
  };
  const auto masked = [](const std::vector<int>&) { return Masked(); };
  rig::make_loader(std::vector{0}, masked, {.device = device}).begin();
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("Hidden"), HasSubstr("Masked")));
}

}  // namespace sampling
