#include "cli/run.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <cstdlib>
#include <iostream>

#include "cli/attempt.h"
#include "cli/processes.h"
#include "torchrig/core/debug.h"

// The launcher is two processes, so that either can clean up when the other is killed. The front
// is the one that the user started, and only passes signals on. The supervisor has a session of
// its own and runs the ranks. Both adopt orphans, and so can find every descendant.
namespace torchrig::cli {
namespace {

sigset_t launcher_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal :
       {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
    // Under nohup, the job is meant to ignore SIGHUP.
    struct sigaction current{};
    ::sigaction(signal, nullptr, &current);
    if (current.sa_handler != SIG_IGN || signal != SIGHUP) sigaddset(&signals, signal);
  }
  sigaddset(&signals, kFrontIsGone);
  return signals;
}

int supervise(const RunOptions& options, pid_t front, const sigset_t& signals) {
  ::setsid();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  ::prctl(PR_SET_PDEATHSIG, kFrontIsGone);
  if (::getppid() != front) return 1;
  std::signal(SIGPIPE, SIG_IGN);
  const detail::Descriptor signal_fd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signal_fd) detail::fail("Cannot watch for signals: ", detail::SystemCause(), '.');
  bool lost_output = false;
  for (int restarts = 0;; ++restarts) {
    const Outcome outcome = run_attempt(options, restarts, signal_fd.get());
    lost_output = lost_output || outcome.lost_output;
    if (outcome.status == 0) return lost_output ? 1 : 0;
    if (!outcome.may_restart || restarts == options.max_restarts) return outcome.status;
    std::cerr << detail::concat("torchrig: restarting the job (", restarts + 1, " of ",
                                options.max_restarts, ")\n");
  }
}

int wait_as_front(pid_t supervisor, const sigset_t& signals) {
  int status = 0;
  while (::waitpid(supervisor, &status, WNOHANG) != supervisor) {
    const int signal = ::sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) ::kill(supervisor, signal);
    if (signal == SIGTSTP) ::raise(SIGSTOP);
  }
  if (WIFSIGNALED(status)) kill_descendants();
  return exit_code(status);
}

[[noreturn]] void become_the_program(const RunOptions& options) {
  if (options.ranks > 1) std::cerr << "torchrig: debug mode, so one rank runs, in the foreground\n";
  for (const char* name : {"RANK", "LOCAL_RANK"}) ::setenv(name, "0", 1);
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) ::setenv(name, "1", 1);
  execute(options.command);
  std::cerr << cannot_run_message(options.command, errno);
  std::exit(127);
}

}  // namespace

int run(const RunOptions& options) {
  if (debug_mode()) become_the_program(options);
  // Nothing that we open may land on a standard stream that the caller closed.
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
  const sigset_t signals = launcher_signals();
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t front = ::getpid();
  std::cout.flush();
  const pid_t supervisor = ::fork();
  if (supervisor < 0) detail::fail("Cannot start a process: ", detail::SystemCause(), '.');
  if (supervisor > 0) return wait_as_front(supervisor, signals);
  int status = 1;
  try {
    status = supervise(options, front, signals);
  } catch (const std::exception& error) {
    std::cerr << "torchrig: " << error.what() << '\n';
  }
  ::_exit(status);
}

}  // namespace torchrig::cli
