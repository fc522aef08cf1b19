#include <c10/core/StreamGuard.h>

#include "tests/device/faults.h"
#include "torchrig/core/streams.h"

namespace {

using rig::detail::record_event;
using testing::Contains;

class Simulated : public testing::Test {
 protected:
  void SetUp() override { SKIP_UNLESS_SIMULATED(); }

  static c10::Stream own() { return rig::detail::current_stream(here::device()); }
  // One that is ordered after all so far.
  static c10::Stream another() {
    const c10::Stream stream = rig::detail::new_stream(here::device());
    record_event(own())->block(stream);
    return stream;
  }
  static void on(const c10::Stream& stream, const std::function<void()>& work) {
    const c10::StreamGuard guard(stream);
    work();
  }
};

TEST_F(Simulated, FindsAUseThatNoEventOrdersAfterAWrite) {
  for (const bool waits : {true, false}) {
    const Faults faults;
    const Tensor halves = here::zeros({2, 4});
    const c10::Stream side = another();
    on(side, [&] { halves[0].add_(1); });
    halves[1].add_(2);
    EXPECT_THAT(faults.seen, IsEmpty());
    if (waits) record_event(side)->block(own());
    halves.sum();
    EXPECT_EQ(faults.seen.size(), waits ? 0 : 1);
    side.synchronize();
  }
}

TEST_F(Simulated, FindsMemoryThatIsFreedWhileAnotherStreamNeedsIt) {
  for (const bool records : {true, false}) {
    const Faults faults;
    Tensor tensor = here::ones(4);
    const c10::Stream side = another();
    on(side, [&] { tensor.sum(); });
    if (records) tensor.record_stream(side);
    tensor.reset();
    EXPECT_EQ(faults.seen.size(), records ? 0 : 1);
  }
}

TEST_F(Simulated, CopiesThroughPinnedMemoryHappenLate) {
  const Faults faults;
  const Tensor pinned = torch::ones(4).pin_memory();
  const int64_t waits = simulated::host_waits();
  const Tensor back = pinned.to(here::device(), /*non_blocking=*/true).to(torch::kCPU, true);
  EXPECT_EQ(simulated::host_waits(), waits);
  EXPECT_TRUE(back.isnan().all().item<bool>());
  pinned.zero_();
  own().synchronize();
  EXPECT_TRUE(same(back, torch::ones(4)));
  EXPECT_THAT(faults.seen, ElementsAre(HasSubstr("had yet to read")));
}

TEST_F(Simulated, CountsEachWaitOfTheHost) {
  const Tensor x = here::ones(4);
  const std::vector<std::function<void()>> calls{[&] { x.sum().item<float>(); },
                                                 [&] { x.cpu(); },
                                                 [&] { torch::ones(1).to(x.device(), true); },
                                                 [&] { x.nonzero(); },
                                                 [&] { x.index({x > 0}); },
                                                 [&] { x.equal(x); },
                                                 [&] { record_event(own())->synchronize(); }};
  for (const auto& call : calls) {
    const int64_t before = simulated::host_waits();
    (x * 2).sin().sum();
    EXPECT_EQ(simulated::host_waits(), before);
    call();
    EXPECT_GT(simulated::host_waits(), before) << &call - calls.data();
  }
}

TEST_F(Simulated, FindsTheWrongDevice) {
  const Faults faults;
  const Tensor other = torch::ones(4, torch::Device(torch::kPrivateUse1, 0));
  EXPECT_THAT(faults.seen, Contains(HasSubstr("not this rank's")));
  here::ones(4).dot(other);
  EXPECT_THAT(faults.seen, Contains(HasSubstr("simulated:1 and simulated:0")));
  here::ones(4).dot(torch::ones(4));
  EXPECT_THAT(faults.seen, Contains(HasSubstr("is the CPU's")));
}

TEST_F(Simulated, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(std::cout << *here::ones(1).data_ptr<float>(), "the host touched its memory");
}

}  // namespace
