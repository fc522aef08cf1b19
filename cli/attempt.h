#pragma once

#include "cli/run.h"

namespace torchrig::cli {

struct Outcome {
  int status = 0;
  /// False if the user ended the job, or its program could not be started.
  bool may_restart = true;
};

/// Starts the ranks once, and returns when they and all that they started are gone.
Outcome run_attempt(const RunOptions& options, int restarts, int signal_fd);

}  // namespace torchrig::cli
