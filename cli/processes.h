#pragma once

#include <csignal>
#include <string>
#include <vector>

namespace torchrig::cli {

/// Tells the supervisor that the launcher's front process has died.
constexpr int kFrontIsGone = SIGPWR;

/// Replaces this process. Returns, with errno set, only if it cannot.
void execute(const std::vector<std::string>& command);
std::string cannot_run_message(const std::vector<std::string>& command, int error);

/// Kills and reaps the children of this process, which is a subreaper, until it has none.
void kill_descendants();

/// A shell's exit code for a wait status, and the same in words.
int exit_code(int status);
std::string describe_exit(int status);

}  // namespace torchrig::cli
