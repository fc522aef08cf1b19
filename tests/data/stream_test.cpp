#include "tests/data/streams.h"

namespace streams {

TEST(Loader, AStreamIsTheSameForAnyNumberOfWorkers) {
  const auto with = [](int workers, int64_t buffer) {
    return rig::make_stream_loader(opener(Counter{50}),
                                   {.batch_size = 4, .workers = workers, .seed = 1},
                                   {.shuffle_buffer = buffer});
  };
  EXPECT_TRUE(same(whole(taken(with(2, 0))), torch::arange(50)));
  auto loader = with(0, 10);
  const Tensor first = taken(loader);
  EXPECT_TRUE(same(sorted(first), torch::arange(50)));
  EXPECT_FALSE(same(whole(first), torch::arange(50)));
  EXPECT_TRUE((whole(first) < torch::arange(50) + 10).all().item<bool>());
  for (const int workers : {1, 3}) EXPECT_TRUE(same(taken(with(workers, 10)), first));
  EXPECT_EQ(loader.epoch(), 1);
  EXPECT_FALSE(same(whole(taken(loader)), whole(first)));
  EXPECT_THAT(error_of([&] { return loader.size(); }), HasSubstr("not known"));
}

template <typename Reader>
void expect_exact_resumes(const Reader& reader, rig::StreamOptions stream) {
  for (const int64_t buffer : {0, 2, 7, 100}) {
    stream.shuffle_buffer = buffer;
    const auto make = [&](int workers) {
      return rig::make_stream_loader(opener(reader),
                                     {.batch_size = 3, .workers = workers, .seed = 2}, stream);
    };
    auto unbroken = make(0);
    const Tensor expected = taken(unbroken);
    // Each step is taken by a new loader.
    c10::IValue state = make(0).state_dict();
    std::vector<Tensor> steps;
    for (int step = 0; step < 15; ++step) {
      auto loader = make(step % 3);
      loader.load_state_dict(state);
      steps.push_back(taken(loader, 1));
      state = loader.state_dict();
    }
    EXPECT_TRUE(same(torch::cat(steps), expected)) << "buffer " << buffer;
    auto next_epoch = make(1);
    next_epoch.load_state_dict(state);
    EXPECT_TRUE(same(taken(next_epoch), taken(unbroken))) << "buffer " << buffer;
  }
}

TEST(Loader, AStreamResumesFromItsStateOrByReplay) {
  const Warnings warnings;
  expect_exact_resumes(SavedCounter{{41}}, {});
  expect_exact_resumes(Counter{41}, {.replayable = true});
  EXPECT_THAT(warnings.seen, IsEmpty());
}

TEST(Loader, AStreamWithAStateRereadsLittle) {
  const TempFolder folder;
  int64_t reads = 0;
  const auto make = [&] {
    return rig::make_stream_loader(opener(SavedCounter{{.end = INT64_MAX, .reads = &reads}}),
                                   {.batch_size = 10, .workers = 0, .seed = 2},
                                   {.shuffle_buffer = 10});
  };
  auto first = make();
  taken(first, 200);
  rig::Checkpoints(folder / "run", first).save();
  const Tensor expected = taken(first, 3);
  auto second = make();
  EXPECT_TRUE(rig::Checkpoints(folder / "run", second).resume());
  reads = 0;
  EXPECT_TRUE(same(taken(second, 3), expected));
  EXPECT_LT(reads, 200);
}

TEST(Loader, AStreamThatCannotResumeSaysSo) {
  auto loader = rig::make_stream_loader(opener(Counter{9}));
  taken(loader, 2);
  const Warnings warnings;
  loader.load_state_dict(loader.state_dict());
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("does not resume exactly")));
  EXPECT_TRUE(same(whole(taken(loader)), torch::arange(9)));
}

TEST(Loader, ABufferThatCannotBeReadAgainSaysSo) {
  struct Simulator {
    std::optional<Tensor> next() { return torch::tensor(place += *speed); }
    c10::IValue state_dict() const { return std::tuple(torch::tensor(place), "moving"); }
    void load_state_dict(const c10::IValue& state) {
      place = state.toTupleRef().elements()[0].toTensor().item<double>();
    }
    const double* speed;
    double place = 0;
  };
  double speed = 1;
  auto loader =
      rig::make_stream_loader(opener(Simulator{&speed}), {.workers = 0}, {.shuffle_buffer = 4});
  taken(loader, 9);
  const c10::IValue state = loader.state_dict();
  const Warnings warnings;
  for (const size_t count : {0, 1}) {
    loader.load_state_dict(state);
    taken(loader, 1);
    EXPECT_THAT(warnings.seen,
                AllOf(testing::SizeIs(count), testing::Each(HasSubstr("another state"))));
    ++speed;
  }
}

TEST(Loader, ACopyOfAVectorCannotGrow) {
  const auto sum = [](const std::vector<Tensor>& samples) { return torch::stack(samples).sum(); };
  const std::vector samples{torch::ones(1)};
  EXPECT_THAT(error_of([&] { rig::make_loader(samples, sum, {.grows = true}); }),
              HasSubstr("std::shared_ptr"));
}

TEST(Loader, AStreamsFaultsReachTheCaller) {
  auto loader = rig::make_stream_loader(opener(SavedCounter{{.end = 20, .broken = 7}}),
                                        {.batch_size = 3, .workers = 3});
  EXPECT_TRUE(same(whole(taken(loader, 2)), torch::arange(6)));
  EXPECT_THROW(taken(loader), std::out_of_range);
  EXPECT_THROW(taken(loader), std::out_of_range);

  auto shorter = rig::make_stream_loader(opener(Counter{4}), {}, {.replayable = true});
  EXPECT_THAT(error_of([&] { shorter.load_state_dict(loader.state_dict()); }),
              HasSubstr("reader's state"));
  auto longer = rig::make_stream_loader(opener(Counter{9}), {}, {.replayable = true});
  taken(longer, 6);
  shorter.load_state_dict(longer.state_dict());
  EXPECT_THAT(error_of([&] { taken(shorter); }), HasSubstr("ends after 4 samples"));
  EXPECT_THAT(error_of([] { taken(rig::make_stream_loader(opener(Counter{0}))); }),
              HasSubstr("too few"));
  EXPECT_THAT(error_of([] { rig::make_stream_loader(opener(Counter{3}), {.shuffle = true}); }),
              HasSubstr("shuffle_buffer"));
}

}  // namespace streams
