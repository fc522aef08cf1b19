#include <latch>

#include <nlohmann/json.hpp>

#include "tests/pool/served.h"

namespace {

using namespace std::chrono_literals;

rig::detail::PoolHooks slow_source() {
  return {.before_transfer = [](auto&) { std::this_thread::sleep_for(2ms); }, .poison = true};
}

TEST(Pool, EvictsTheLeastRecentlyUsedButNoPinnedModel) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 2 * Served::kBytes});
  const Served a(pool, folder, 0);
  const Served b(pool, folder, 1);
  const Served c(pool, folder, 2);
  const auto resident = [&] {
    return std::array{a.handle.is_resident(), b.handle.is_resident(), c.handle.is_resident()};
  };
  EXPECT_EQ(a.handle.bytes(), Served::kBytes);
  for (const Served* model : {&a, &b, &a, &c}) EXPECT_TRUE(model->answers());
  EXPECT_THAT(resident(), ElementsAre(true, false, true));
  const auto stats = pool.stats();
  EXPECT_EQ(std::tuple(stats.hits, stats.loads, stats.evictions, stats.bytes_in_use),
            std::tuple(1, 3, 1, 2 * Served::kBytes));
  a.handle.pin();
  EXPECT_TRUE(b.answers());
  EXPECT_THAT(resident(), ElementsAre(true, true, false));
  c.handle.pin();
  EXPECT_FALSE(b.handle.prefetch());
  EXPECT_THAT(error_of([&] { return b.answers(); }), HasSubstr("pinned"));
  c.handle.unpin();
  EXPECT_TRUE(b.handle.prefetch());
  EXPECT_TRUE(b.answers());
}

TEST(Pool, AnEvictedModelIsAnErrorBehindItsBackUntilLoaded) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  std::optional<Served> model(std::in_place, pool, folder, 0);
  nn::Sequential net = model->net;
  EXPECT_TRUE(model->answers());
  model->handle.evict();
  EXPECT_THAT(error_of<std::exception>([&] { net->forward(model->input); }),
              HasSubstr("ModelPool"));
  EXPECT_THAT(error_of([&] { pool.add(net, model->path); }), HasSubstr("already in a pool"));
  EXPECT_THAT(error_of([&] { rig::load(net, model->path); }), HasSubstr("already in a pool"));
  EXPECT_THAT(error_of([&] { rig::move_to(net, torch::kDouble); }), HasSubstr("already in a pool"));
  model.reset();
  rig::load(net, folder / "0.safetensors");
  EXPECT_TRUE(same_state(net, make_mlp(0, 64, 3)));
}

TEST(Pool, ResultsNeverPointIntoTheArena) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, slow_source());
  const Served model(pool, folder, 0);
  const auto [view, list, boxed] = model.handle.run([](nn::SequentialImpl& net) {
    const auto p = net.parameters();
    return std::tuple(p[0].t(), std::vector{std::optional(p[1])},
                      c10::IValue(std::tuple(std::vector{p[2]}, 1)));
  });
  model.handle.evict();
  const auto expected = make_mlp(0, 64, 3)->parameters();
  EXPECT_TRUE(same(view, expected[0].t()));
  EXPECT_TRUE(same(list[0].value_or(Tensor()), expected[1]));
  EXPECT_TRUE(same(boxed.toTupleRef().elements()[0].toTensorVector()[0], expected[2]));
}

struct Awkward : nn::Module {
  Awkward() { Module::to(here::device()); }
  Tensor forward(const Tensor& x) {
    const Tensor h = std::get<0>(rnn(x.matmul(cached_view)));
    return norm(torch::cat(
        {(x.sum().item<float>() > 0 ? left : right)(h[0]), left->weight, right->weight}));
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(6));
  nn::Linear right = register_module("right", nn::Linear(6, 6));
  nn::Linear left = register_module("left", nn::Linear(6, 6));
  nn::GRU rnn = register_module("rnn", nn::GRU(nn::GRUOptions(4, 6).num_layers(2)));
  Tensor projection = register_parameter("projection", here::randn({4, 8}));
  Tensor cached_view = projection.detach().t();
};

TEST(Pipeline, TakesViewsListsRnnsAndBranchesAndLearnsTheirOrder) {
  const TempFolder folder;
  Awkward reference;
  Awkward net;
  rig::save(reference, folder / "a.pt");
  rig::ModelPool pool(
      {.device = here::device(), .capacity_bytes = 1 << 20, .timeline = folder / "timeline.json"},
      slow_source());
  const auto handle = pool.add(net, folder / "a.pt", {.name = "a \"name\""});
  const rig::Evaluation scope(reference);
  for (const double sign : {1, -1, 1}) {
    const Tensor x = sign * here::rand({2, 3, 8});
    EXPECT_TRUE(same(handle(x), reference.forward(x)));
    handle.evict();
  }
  handle.plan().save(folder / "plan.json");
  const auto plan = rig::LoadPlan::load(folder / "plan.json");
  std::vector<std::string> order;
  for (const auto& group : plan.groups) order.insert(order.end(), group.begin(), group.end());
  EXPECT_THAT(std::vector({order[0], order[1], order[9], order[11]}),
              ElementsAre("projection", "rnn.weight_ih_l0", "left.weight", "right.weight"));

  rig::write_pack(reference, folder / "a.pack", plan);
  Awkward second;
  const auto planned = pool.add(second, folder / "a.pack", {.plan = plan});
  EXPECT_EQ(planned.plan(), plan);
  EXPECT_TRUE(same(planned(here::ones({1, 1, 8})), reference.forward(here::ones({1, 1, 8}))));

  planned.evict();  // Ends the copies of the unused branch, which would add to the file.
  std::set<std::string> categories;
  for (const auto& event : nlohmann::json::parse(std::ifstream(folder / "timeline.json")))
    categories.insert(event.value("cat", ""));
  EXPECT_THAT(categories, testing::IsSupersetOf({"copy", "wait", "compute"}));
}

TEST(Pipeline, RunsTheFirstLayerBeforeTheLastHasArrived) {
  const TempFolder folder;
  std::latch first_layer_ran(1);
  const auto hold_later_layers = [&](const std::string& name) {
    if (!name.starts_with("0.")) first_layer_ran.wait();
  };
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20},
                      {.before_transfer = hold_later_layers});
  const Served model(pool, folder, 0);
  model.handle.run([&](nn::SequentialImpl& net) {
    net[0]->as<nn::Linear>()->forward(model.input);
    EXPECT_LT(pool.stats().bytes_loaded, Served::kBytes / 2);
    first_layer_ran.count_down();
  });
}

TEST(Pipeline, TakesTorchScriptTiesOtherDtypesAndMetaModules) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, slow_source());
  const Tensor x = here::randn({3, 8});
  make_script(0).save(folder / "script.pt");
  const auto script = pool.add(make_script(1), folder / "script.pt", {.keep_in_host_memory = true});
  std::filesystem::remove(folder / "script.pt");
  for (int i = 0; i < 4; ++i, script.evict())
    EXPECT_TRUE(same(script({x}).toTensor(), make_script(0)({x}).toTensor()));

  LanguageModel reference;
  LanguageModel net;
  for (const auto& model : {reference, net}) rig::tie(model, "head.weight", "embed.weight");
  rig::save(reference, folder / "tied.safetensors");
  for (const auto& model : {reference, net}) rig::move_to(model, torch::kDouble);
  rig::move_to(net, torch::kMeta);
  const auto tied = pool.add(net, folder / "tied.safetensors");
  EXPECT_EQ(tied.bytes(), 512);
  EXPECT_TRUE(same(tied(here::arange(5)), reference(here::arange(5))));
}

TEST(Pipeline, WeightsReadOutsideOperatorsAreAnErrorOrRight) {
  SKIP_ON_A_DEVICE("it reads through pointers");
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20}, slow_source());
  const auto raw = [](nn::SequentialImpl& net) { return *net.parameters()[2].data_ptr<float>(); };
  const auto threaded = [](nn::SequentialImpl& net) {
    return std::async(std::launch::async,
                      [&] { return net.parameters()[2].view(-1)[0].item<float>(); })
        .get();
  };
  const Served pipelined(pool, folder, 0);
  EXPECT_THAT(error_of<std::exception>([&] { pipelined.handle.run(raw); }),
              HasSubstr("ModelOptions::pipelined"));
  EXPECT_THAT(error_of<std::exception>([&] { pipelined.handle.run(threaded); }),
              HasSubstr("ModelOptions::pipelined"));
  const Served whole(pool, folder, 1, 64, 3, ".pt", {.pipelined = false});
  EXPECT_EQ(whole.handle.run(threaded), raw(*make_mlp(1, 64, 3)));
  EXPECT_EQ(whole.handle.run(raw), raw(*make_mlp(1, 64, 3)));
}

TEST(Pool, ADamagedFileReachesTheCallerAndCanBeMended) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  const Served cut(pool, folder, 0);
  const Served flipped(pool, folder, 1, 64, 3, ".pack");
  const Served healthy(pool, folder, 2);
  std::filesystem::resize_file(cut.path, 9000);
  std::fstream(flipped.path, std::ios::in | std::ios::out).seekp(20'000).put('x');
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(error_of([&] { return cut.answers(); }), HasSubstr("truncated"));
    EXPECT_THAT(error_of([&] { return flipped.answers(); }), HasSubstr("checksum"));
    EXPECT_TRUE(healthy.answers());
  }
  rig::save(make_mlp(0, 64, 3), cut.path);
  rig::write_pack(make_mlp(1, 64, 3), flipped.path);
  EXPECT_TRUE(cut.answers());
  EXPECT_TRUE(flipped.answers());
}

TEST(Pool, StreamsALargeModelButRefusesATooLargeTensor) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 17'000}, slow_source());
  const Served large(pool, folder, 0, 64, 6);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(large.answers());
  const auto peek = [](nn::SequentialImpl& net) {
    return *net.parameters()[0].t().data_ptr<float>();
  };
  EXPECT_THAT(error_of<std::exception>([&] { large.handle.run(peek); }),
              HasSubstr("not in memory"));
  const auto wide = make_mlp(1, 70, 2);
  EXPECT_THAT(error_of([&] { pool.add(wide); }),
              AllOf(HasSubstr("\"2.weight\" needs 19600"), HasSubstr("16896")));
  EXPECT_TRUE(same_state(wide, make_mlp(1, 70, 2)));
}

TEST(Pool, ClosesTheGapsBetweenPinnedModels) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 24 * 2048}, slow_source());
  std::deque<Served> small;
  for (uint64_t seed = 0; seed < 24; ++seed)
    small.emplace_back(pool, folder, seed, 4, 1, "").handle.pin();
  for (size_t i = 0; i < small.size(); i += 2) small[i].handle.unpin();
  const Served large(pool, folder, 50, 64, 2);
  EXPECT_TRUE(large.answers());
  for (size_t i = 1; i < small.size(); i += 2) EXPECT_TRUE(small[i].answers());
  EXPECT_TRUE(large.handle.is_resident());
}

TEST(Pool, OneTasksExceptionHarmsNoOtherAndNestedCallsAreRefused) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = Served::kBytes, .workers = 2});
  const Served a(pool, folder, 0);
  const Served b(pool, folder, 1);
  auto bad = a.handle.submit(here::ones(3));
  auto good = b.handle.submit(b.input);
  EXPECT_THROW(bad.get(), c10::Error);
  EXPECT_TRUE(same(good.get(), b.expected));
  EXPECT_THAT(error_of([&] { a.handle.run([&](auto&) { b.handle(b.input); }); }),
              HasSubstr("inside a pooled call"));
  EXPECT_TRUE(a.answers());
}

TEST(Pool, StartsNoThreadInDebugMode) {
  const TempFolder folder;
  const rig::DebugEnabled debug;
  const auto caller = std::this_thread::get_id();
  const size_t threads = thread_count();
  rig::ModelPool pool(
      {.device = here::device(), .capacity_bytes = Served::kBytes},
      {.before_transfer = [&](auto&) { EXPECT_EQ(std::this_thread::get_id(), caller); }});
  EXPECT_LE(thread_count(), threads);
  const Served small(pool, folder, 0);
  const Served large(pool, folder, 1, 64, 6);
  EXPECT_TRUE(small.handle.prefetch() && small.handle.is_resident());
  EXPECT_TRUE(same(large.handle.submit(large.input).get(), large.expected));
}

TEST(Pool, ThousandsOfSwitchesAreBitIdentical) {
  switch_at_random({.poison = true}, 4000);
  switch_at_random({.poison = true}, 1000, {.map_cached_files = true});
}

TEST(Pool, SwitchesAreBitIdenticalWithASlowAndFailingSource) {
  std::atomic<int> transfers = 0;
  const auto unreliable = [&](auto&) {
    const int count = ++transfers;
    if (count % 7 == 0) std::this_thread::sleep_for(300us);
    if (count % 97 == 0) throw std::ios_base::failure("injected");
  };
  switch_at_random({.before_transfer = unreliable, .poison = true}, 2000);
}

}  // namespace
