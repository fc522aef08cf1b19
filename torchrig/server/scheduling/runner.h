#pragma once

#include "torchrig/server/scheduling/scheduler.h"
#include "torchrig/server/scheduling/served_model.h"

namespace torchrig::detail {

/// Runs a turn's requests as a batch, ends each of them or puts it back, and ends the turn.
void run_turn(Scheduler::Turn turn, int runner, Scheduler& scheduler, Catalog& catalog);

/// Answers a request that the scheduler does not hold, and counts it.
void refuse(const Request& request, const StatusError& error, Catalog& catalog);

}  // namespace torchrig::detail
