#pragma once

#include "tests/simulated/simulated.h"
#include "tests/support/support.h"

/// Collects the simulated device's faults while it lives. Otherwise each fails the running test.
class Faults {
 public:
  Faults()
      : previous_(
            simulated::set_fault_handler([this](const auto& text) { seen.push_back(text); })) {}
  ~Faults() { simulated::set_fault_handler(previous_); }
  std::vector<std::string> seen;

 private:
  simulated::FaultHandler previous_;
};

/// The faults of `work`, when no stream waits for another.
inline std::vector<std::string> faults_without_waits(const std::function<void()>& work) {
  const Faults faults;
  {
    const simulated::WaitsRemoved removed;
    work();
  }
  at::accelerator::synchronizeDevice(here::device().index());
  return faults.seen;
}

struct FaultsFailTests : testing::Environment {
  void SetUp() override {
    if (!simulated::is_installed()) return;
    previous = simulated::set_fault_handler([](const auto& text) { ADD_FAILURE() << text; });
  }
  void TearDown() override {
    if (previous) simulated::set_fault_handler(previous);
  }
  simulated::FaultHandler previous;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
inline const auto* const kFaultsFailTests = testing::AddGlobalTestEnvironment(new FaultsFailTests);
