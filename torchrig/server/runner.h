#pragma once

#include "torchrig/server/queues.h"
#include "torchrig/server/repository.h"

namespace torchrig::detail {

/// Takes requests, runs them in batches, and answers them, until it is told to stop.
/// While it has no worker, it leaves them to the other runners. `worker_pool` is null without
/// workers.
void run_requests(int runner, Queues& queues, Repository& repository, WorkerPool* worker_pool,
                  const std::stop_token& stop);

/// Answers a request that reaches no model, and counts it.
void refuse(const Inference& inference, const StatusError& status_error, Repository& repository);

/// For a request that was given up.
StatusError given_up();

}  // namespace torchrig::detail
