#include "cli/processes.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "torchrig/core/text.h"

namespace torchrig::cli {
namespace {

// Until we reap a child its id cannot go to another process, so these are safe to signal.
std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    siginfo_t info{};
    if (pid > 0 && ::waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0)
      children.push_back(pid);
  }
  return children;
}

}  // namespace

void execute(const std::vector<std::string>& command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  ::execvp(words[0], words.data());
}

std::string cannot_run_message(const std::vector<std::string>& command, int error) {
  std::error_code ignored;
  const bool is_here = error == ENOENT && command[0].find('/') == std::string::npos &&
                       std::filesystem::exists(command[0], ignored);
  return detail::concat(
      "torchrig: cannot run ", detail::quote(command[0]), ": ", std::strerror(error),
      is_here ? ". Put ./ before its name.\n" : ". Check its path and its permissions.\n");
}

void kill_descendants() {
  for (auto children = own_children(); !children.empty(); children = own_children()) {
    for (const pid_t child : children) ::kill(child, SIGKILL);
    for (const pid_t child : children) ::waitpid(child, nullptr, 0);
  }
}

int exit_code(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

std::string describe_exit(int status) {
  if (!WIFSIGNALED(status)) return detail::concat("exited with status ", WEXITSTATUS(status));
  return detail::concat("was ended by signal ", WTERMSIG(status), " (",
                        ::strsignal(WTERMSIG(status)), ')');
}

}  // namespace torchrig::cli
