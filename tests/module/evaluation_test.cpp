#include <latch>
#include <thread>

#include "tests/support/support.h"

namespace {

TEST(Evaluation, LastsUntilTheLastThreadsScopeEndsAndThenRestoresEachFlag) {
  for (const bool other_takes_a_child : {false, true}) {
    const nn::Dropout child;
    nn::BatchNorm1d frozen(2);
    const nn::Sequential net(child, frozen);
    frozen->eval();
    std::latch entered(1);
    std::latch left(1);
    std::jthread other;
    {
      const rig::Evaluation scope(net);
      other = std::jthread([&] {
        const rig::Evaluation inner(other_takes_a_child ? rig::ModuleView(child) : net);
        entered.count_down();
        left.wait();
        EXPECT_FALSE(child->is_training());
      });
      entered.wait();
    }
    EXPECT_EQ(net->is_training(), other_takes_a_child);
    left.count_down();
    other.join();
    EXPECT_TRUE(net->is_training() && child->is_training());
    EXPECT_FALSE(frozen->is_training());
  }
}

}  // namespace
