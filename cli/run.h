#pragma once

#include <string>
#include <vector>

namespace torchrig::cli {

struct RunOptions {
  int ranks = 1;
  int max_restarts = 0;
  /// How long the ranks may take to end after a forwarded SIGTERM, SIGINT, SIGHUP or SIGQUIT.
  double grace_seconds = 30;
  std::vector<std::string> command;
};

/// Runs a job on this host, and returns the exit status for it.
int run(const RunOptions& options);

}  // namespace torchrig::cli
