#include "tests/simulated/simulated.h"

#include <unistd.h>

#include <csignal>

#include "tests/simulated/machine.h"

namespace simulated {
namespace {

struct sigaction action_before{};

// It returns, and the access faults again, under the action from before.
void explain_segmentation_fault(int signal, siginfo_t* info, void* /*context*/) {
  constexpr std::string_view kText = "fault on the simulated device: the host touched its memory\n";
  if (Machine::instance().owns(info->si_addr))
    static_cast<void>(::write(STDERR_FILENO, kText.data(), kText.size()) < 0);
  ::sigaction(signal, &action_before, nullptr);
}

bool install() {
  const char* wanted = std::getenv("TORCHRIG_TEST_DEVICE");
  if (wanted == nullptr || wanted != std::string_view("simulated")) return false;
  register_runtime();
  register_operators();
  register_cuda_operators();
  if (std::getenv("TORCHRIG_TEST_WITHOUT_BACKEND") == nullptr) register_backend();
  if (const char* index = std::getenv("LOCAL_RANK"))
    Machine::instance().own_index = std::stoi(index) % kDevices;
  struct sigaction action{};
  action.sa_sigaction = explain_segmentation_fault;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGSEGV, &action, &action_before);
  return true;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a test program may end so.
[[maybe_unused]] const bool kInstalledBeforeMain = is_installed();

auto lock_machine() {
  return std::unique_lock(Machine::instance().mutex);
}

}  // namespace

bool is_installed() {
  static const bool installed = install();
  return installed;
}

FaultHandler set_fault_handler(FaultHandler handler) {
  const auto lock = lock_machine();
  return std::exchange(Machine::instance().on_fault, std::move(handler));
}

int64_t host_waits() {
  const auto lock = lock_machine();
  return Machine::instance().waits;
}

std::string last_host_wait() {
  const auto lock = lock_machine();
  return Machine::instance().last_wait;
}

int64_t take_peak_bytes() {
  const auto lock = lock_machine();
  return std::exchange(Machine::instance().peak_bytes, Machine::instance().bytes);
}

int64_t pinned_bytes() {
  return Machine::instance().pinned_bytes;
}

int64_t calls_of(const std::string& name) {
  const auto lock = lock_machine();
  return Machine::instance().calls[name];
}

WaitsRemoved::WaitsRemoved() {
  Machine::instance().waits_are_removed = true;
}

WaitsRemoved::~WaitsRemoved() {
  Machine::instance().waits_are_removed = false;
}

}  // namespace simulated
