#include "cli/attempt.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <iostream>
#include <map>
#include <optional>

#include "cli/line_relay.h"
#include "cli/processes.h"
#include "torchrig/core/environment.h"

namespace torchrig::cli {
namespace {

using detail::Descriptor;

// After a failure the other ranks get this long to say what they saw, and as long again to obey
// SIGTERM.
constexpr std::chrono::milliseconds kTimeToReport{2500};
// Once a job that was told to end has ended, a reader may pause this long before the rest is
// dropped.
constexpr std::chrono::seconds kTimeToRead{5};

// Binds a loopback port without listening. Nobody is then handed it by chance, but rank 0 can bind
// it.
std::pair<Descriptor, int> reserve_port() {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int on = 1;
  if (!socket || ::bind(socket.get(), name, length) != 0 ||
      ::getsockname(socket.get(), name, &length) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    detail::fail("Cannot get a port on loopback: ", detail::SystemCause(),
                 ". Check that the interface lo is up.");
  }
  return {std::move(socket), ntohs(address.sin_port)};
}

void set_variable(const char* name, int value, bool replace = true) {
  ::setenv(name, std::to_string(value).c_str(), replace ? 1 : 0);
}

// One start of the ranks. It runs on the supervisor's only thread, which gets signals through a
// descriptor, and never blocks without looking at that.
class Attempt : detail::Immovable {
 public:
  Attempt(const RunOptions& options, int restarts, int signal_fd)
      : options_(options), signal_fd_(signal_fd), port_(reserve_port()) {
    ::setenv("MASTER_ADDR", "127.0.0.1", 1);
    ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
    ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    set_variable("MASTER_PORT", port_.second);
    set_variable("WORLD_SIZE", options.ranks);
    set_variable("LOCAL_WORLD_SIZE", options.ranks);
    set_variable("TORCHELASTIC_RESTART_COUNT", restarts);
    set_variable("OMP_NUM_THREADS", std::max(1, detail::usable_cores() / options.ranks), false);
  }
  ~Attempt() { kill_descendants(); }

  Outcome run() {
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (!start(rank)) return {127, false};
    }
    while (!running_.empty()) wait_for_events();
    kill_descendants();
    for (LineRelay& relay : relays_) {
      if (relay.has_open_line()) relay.finish();
    }
    for (LineRelay& relay : relays_) relay.finish();
    report_lost_output();
    if (!failure_.empty()) std::cerr << "torchrig: " + failure_ + '\n';
    return outcome_;
  }

 private:
  Output open_output(int fd) {
    // Output that nobody reads must not keep a job that was told to end.
    return {fd, [this](Clock::time_point last_progress) {
              handle_signals();
              return outcome_.may_restart || !running_.empty() ||
                     Clock::now() - std::max(last_progress, last_exit_) < kTimeToRead;
            }};
  }

  // The ranks go on, since their work is worth more than its log.
  void report_lost_output() {
    const std::string& why = stdout_.failure().empty() ? stderr_.failure() : stdout_.failure();
    if (why.empty() || std::exchange(outcome_.lost_output, true)) return;
    std::cerr << "torchrig: the ranks' output cannot be written (" + why +
                     "), so the job will count as failed. Send it where there is room.\n";
  }

  bool start(int rank) {
    const Descriptor out = relays_.emplace_back(stdout_).take_writer();
    const Descriptor err = relays_.emplace_back(stderr_).take_writer();
    // This pipe closes at a successful exec, and otherwise carries errno.
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0)
      detail::fail("Cannot make a pipe: ", detail::SystemCause(), '.');
    const Descriptor report(ends[0]);
    Descriptor reporter(ends[1]);
    set_variable("RANK", rank);
    set_variable("LOCAL_RANK", rank);
    const pid_t supervisor = ::getpid();
    const pid_t pid = ::fork();
    if (pid < 0) detail::fail("Cannot start rank ", rank, ": ", detail::SystemCause(), '.');
    if (pid == 0) {
      ::setpgid(0, 0);
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() != supervisor) ::_exit(1);
      if (rank > 0) ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      ::dup2(out.get(), STDOUT_FILENO);
      ::dup2(err.get(), STDERR_FILENO);
      for (const int signal : {SIGPIPE, SIGINT, SIGQUIT}) std::signal(signal, SIG_DFL);
      sigset_t none;
      sigemptyset(&none);
      ::sigprocmask(SIG_SETMASK, &none, nullptr);
      execute(options_.command);
      const int error = errno;
      ::_exit(::write(reporter.get(), &error, sizeof error) > 0 ? 127 : 126);
    }
    running_.emplace(pid, rank);
    reporter = {};
    int error = 0;
    if (::read(report.get(), &error, sizeof error) <= 0) return true;
    std::cerr << cannot_run_message(options_.command, error);
    return false;
  }

  void wait_for_events() {
    std::vector<pollfd> watched{{signal_fd_, POLLIN, 0}};
    for (const LineRelay& relay : relays_) watched.push_back({relay.reader(), POLLIN, 0});
    const bool has_timer = deadline_ || std::ranges::any_of(relays_, &LineRelay::holds_text);
    ::poll(watched.data(), watched.size(), has_timer ? 50 : -1);
    for (size_t i = 0; i < relays_.size(); ++i) {
      if (watched[i + 1].revents != 0 || relays_[i].holds_text()) relays_[i].pump();
    }
    report_lost_output();
    handle_signals();
  }

  void handle_signals() {
    for (signalfd_siginfo info{}; ::read(signal_fd_, &info, sizeof info) > 0;) {
      on_signal(static_cast<int>(info.ssi_signo), info.ssi_pid);
    }
    if (deadline_ && Clock::now() >= *deadline_) {
      signal_ranks(std::exchange(at_deadline_, SIGKILL));
      signal_ranks(SIGCONT);
      deadline_ = Clock::now() + kTimeToReport;
    }
  }

  void on_signal(int signal, uint32_t sender) {
    if (signal == SIGCHLD) {
      // Signals merge, and the one that is left names the child that ended first.
      reap(static_cast<pid_t>(sender));
      while (reap(-1)) {
      }
    } else if (signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGCONT || signal == SIGTSTP) {
      signal_ranks(signal == SIGTSTP ? SIGSTOP : signal);
    } else if (signal == kFrontIsGone || (signal == SIGINT && !outcome_.may_restart)) {
      outcome_.may_restart = false;
      signal_ranks(SIGKILL);
    } else {
      if (std::exchange(outcome_.may_restart, false) && !deadline_) {
        deadline_ = Clock::now() +
                    std::chrono::milliseconds(static_cast<int64_t>(options_.grace_seconds * 1000));
      }
      signal_ranks(signal);
      signal_ranks(SIGCONT);
    }
  }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t pid = ::waitpid(which, &status, WNOHANG);
    const auto rank = running_.extract(pid);
    if (rank) last_exit_ = Clock::now();
    if (rank && status != 0 && failure_.empty()) {
      failure_ = detail::concat("rank ", rank.mapped(), " (pid ", pid, ") failed first: it ",
                                describe_exit(status));
      outcome_.status = exit_code(status);
      if (!deadline_) {
        deadline_ = Clock::now() + kTimeToReport;
        at_deadline_ = SIGTERM;
      }
    }
    return pid > 0;
  }

  void signal_ranks(int signal) const {
    for (const auto& entry : running_) {
      if (::kill(-entry.first, signal) != 0) ::kill(entry.first, signal);
    }
  }

  const RunOptions& options_;
  int signal_fd_;
  std::pair<Descriptor, int> port_;
  std::map<pid_t, int> running_;
  Output stdout_ = open_output(STDOUT_FILENO);
  Output stderr_ = open_output(STDERR_FILENO);
  std::deque<LineRelay> relays_;
  Clock::time_point last_exit_;
  std::optional<Clock::time_point> deadline_;
  int at_deadline_ = SIGKILL;
  std::string failure_;
  Outcome outcome_;
};

}  // namespace

Outcome run_attempt(const RunOptions& options, int restarts, int signal_fd) {
  return Attempt(options, restarts, signal_fd).run();
}

}  // namespace torchrig::cli
