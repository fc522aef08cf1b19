#include "tests/support/ranks.h"

namespace {

// The same on all ranks: [rank, part, row, column], as small whole numbers.
Tensor parts_of_all(const rig::Communicator& ranks, int64_t rows, at::ScalarType dtype) {
  here::manual_seed(rows);
  return (12 * here::randint(-2, 3, {ranks.size(), ranks.size(), rows, 3})).to(dtype);
}

void expect_scatter_gather_and_exchange(const rig::Communicator& ranks) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kShort, torch::kComplexDouble}) {
    for (const int64_t rows : {0, 1, 50'021}) {
      const Tensor all = parts_of_all(ranks, rows, dtype);
      const Tensor own = all[ranks.rank()].flatten(0, 1).t().contiguous().t();
      const Tensor for_me = all.select(1, ranks.rank());
      EXPECT_TRUE(same(ranks.reduce_scatter(own), for_me.sum(0, false, dtype)));
      if (dtype == torch::kFloat) {
        EXPECT_TRUE(same(ranks.reduce_scatter(own, rig::Reduce::Mean), for_me.mean(0)));
        EXPECT_TRUE(same(ranks.reduce_scatter(own, rig::Reduce::Min), for_me.amin(0)));
      }
      EXPECT_TRUE(same(ranks.all_gather(own), all.flatten(0, 2)));
      EXPECT_TRUE(same(ranks.all_to_all(own), for_me.flatten(0, 1)));
    }
  }
}

TEST(Communicator, ScattersGathersAndExchanges) {
  const rig::World world;
  expect_scatter_gather_and_exchange(world);
  EXPECT_TRUE(same(world.all_gather(here::tensor(world.rank())), here::arange(world.size())));
  EXPECT_THAT(error_of([&] { world.all_to_all(here::ones(5)); }), HasSubstr("equal parts"));
}

TEST(Communicator, ANanOnAnyRankIsTheMinimumAndTheMaximum) {
  const rig::World world;
  const int64_t size = world.size();
  for (const auto dtype : {torch::kFloat, torch::kDouble, torch::kHalf}) {
    for (const auto op : {rig::Reduce::Min, rig::Reduce::Max}) {
      // In each row, column r has rank r's NaN, and the last column has none.
      const Tensor own = here::full({size, size + 1}, world.rank(), dtype);
      own.select(1, world.rank()).fill_(NAN);
      for (const Tensor& result :
           {world.reduce_scatter(own, op), world.all_reduce(own.clone(), op)}) {
        EXPECT_TRUE(result.slice(1, 0, size).isnan().all().item<bool>());
        EXPECT_EQ(result[0][size].item<double>(), op == rig::Reduce::Max ? size - 1 : 0);
      }
    }
  }
}

TEST(Communicator, StartedCallsReturnAtOnceAndKeepTheirOrder) {
  const rig::World world;
  const bool is_late = world.rank() == 1;
  if (is_late) world.receive(here::empty(1), 0);
  const Tensor value = here::ones(world.size());
  rig::Pending sum = world.start_all_reduce(value);
  rig::Pending part = world.start_reduce_scatter(here::ones(world.size()));
  rig::Pending all = world.start_all_gather(here::tensor(world.rank()));
  rig::Pending exchanged = world.start_all_to_all(here::full(world.size(), world.rank()));
  rig::Pending last = world.start_broadcast(here::tensor(world.rank()), 1);
  if (world.rank() == 0) {
    EXPECT_FALSE(sum.is_done());
    world.send(here::ones(1), 1);
  }
  world.barrier();
  EXPECT_TRUE(last.is_done());
  EXPECT_EQ(last.wait().item<int>(), 1);
  EXPECT_TRUE(same(exchanged.wait(), all.wait()));
  EXPECT_TRUE(same(all.wait(), here::arange(world.size())));
  EXPECT_EQ(part.wait().item<int>(), world.size());
  EXPECT_TRUE(same(sum.wait(), here::ones(world.size()) * world.size()));
  EXPECT_TRUE(sum.wait().is_same(value));
}

TEST(Communicator, MessagesGoRoundARingInOrder) {
  const rig::World world;
  const int next = (world.rank() + 1) % world.size();
  const int previous = (world.rank() + world.size() - 1) % world.size();
  const auto message = [](int rank, int64_t rows) {
    return here::arange(rows * 2).view({2, rows}).t() + rank;
  };
  std::vector<rig::Pending> sends;
  for (const int64_t rows : {300'000, 0, 1, 5})
    sends.push_back(world.start_send(message(world.rank(), rows), next));
  for (const int64_t rows : {300'000, 0})
    EXPECT_TRUE(same(world.receive(message(-1, rows), previous), message(previous, rows)));
  EXPECT_THAT(error_of([&] { world.receive(here::empty(2), previous); }),
              AllOf(HasSubstr("sent int64[1, 2]"), HasSubstr("float32[2]")));
  EXPECT_TRUE(same(world.receive(message(-1, 5), previous), message(previous, 5)));
  for (rig::Pending& send : sends) send.wait();
  EXPECT_THAT(error_of([&] { world.send(here::ones(1), world.rank()); }),
              HasSubstr("another rank"));
}

TEST(Communicator, ATeamHasTheCallsAndTransportOfTheWorld) {
  const rig::World world;
  const auto team = world.split(world.rank() == 1 ? -7 : 7);
  std::vector<int> members;
  for (int rank = 0; rank < world.size(); ++rank) {
    if ((rank == 1) == (world.rank() == 1)) members.push_back(rank);
  }
  EXPECT_EQ(team.world_ranks(), members);
  EXPECT_EQ(members.at(team.rank()), world.rank());
  EXPECT_EQ(team.transport(), team.size() == 1 ? "none" : world.transport());
  EXPECT_EQ(team.all_reduce(here::tensor(world.rank())).item<int64_t>(),
            c10::sum_integers(members));
  expect_scatter_gather_and_exchange(team);
  const Tensor x = here::ones(1).requires_grad_();
  team.sum(x).backward();
  EXPECT_EQ(x.grad().item<int>(), team.size());
  const auto pair = team.split(team.rank() / 2);
  EXPECT_EQ(pair.broadcast(here::tensor(world.rank())).item<int>(),
            members.at(team.rank() / 2 * 2));
  world.barrier();
}

}  // namespace
