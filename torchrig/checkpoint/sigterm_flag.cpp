#include "torchrig/checkpoint/sigterm_flag.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace torchrig::detail {
namespace {

enum class Sigterm : uint8_t { kNone, kArrived, kSaved };
std::atomic<Sigterm> sigterm_state = Sigterm::kNone;

// The mutex guards these.
std::mutex sigterm_mutex;
int sigterm_flags = 0;
struct sigaction programs_action{};

void on_sigterm(int /*signal*/) {
  sigterm_state = Sigterm::kArrived;
}

}  // namespace

SigtermFlag::SigtermFlag() {
  const std::scoped_lock lock(sigterm_mutex);
  struct sigaction action{};
  action.sa_handler = &on_sigterm;
  action.sa_flags = SA_RESTART;
  struct sigaction previous{};
  ::sigaction(SIGTERM, &action, &previous);
  if (previous.sa_handler != &on_sigterm) programs_action = previous;
  ++sigterm_flags;
}

SigtermFlag::~SigtermFlag() {
  const std::scoped_lock lock(sigterm_mutex);
  if (--sigterm_flags > 0) return;
  struct sigaction present{};
  ::sigaction(SIGTERM, nullptr, &present);
  if (present.sa_handler == &on_sigterm) ::sigaction(SIGTERM, &programs_action, nullptr);
  Sigterm saved = Sigterm::kSaved;
  sigterm_state.compare_exchange_strong(saved, Sigterm::kNone);
}

bool SigtermFlag::arrived() {
  return sigterm_state != Sigterm::kNone;
}

void SigtermFlag::note_saved() {
  sigterm_state = Sigterm::kSaved;
}

}  // namespace torchrig::detail
