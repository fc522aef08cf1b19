#pragma once

#include "cli/run.h"

namespace torchrig::cli {

/// How one start of the ranks ended.
struct Outcome {
  int status = 0;
  /// False if the user ended the job, or its program could not be started.
  bool may_restart = true;
  /// Whether some of the ranks' output could not be written.
  bool lost_output = false;
};

/// Starts the ranks once, and returns when they and all that they started are gone.
Outcome run_attempt(const RunOptions& options, int restarts, int signal_fd);

}  // namespace torchrig::cli
