#include "torchrig/server/models/model_host.h"

#include <ATen/Parallel.h>

#include "torchrig/core/environment.h"
#include "torchrig/pool/pool_entry.h"
#include "torchrig/server/workers/worker.h"

namespace torchrig::detail {

ModelHost::ModelHost(FolderOptions options, int64_t most_output_bytes)
    : options_(std::move(options)),
      log_(options_.log),
      pool_({.device = options_.device, .capacity_bytes = options_.capacity_bytes, .workers = 0},
            {.is_shared = options_.workers > 0}) {
  load_libraries(options_.libraries);
  torch::nn::Module nothing;
  const std::shared_ptr<Pool> pool = entry_of(pool_.add(nothing))->pool;
  options_.device = pool->options.device;
  const auto threads =
      static_cast<int>(env_integer("OMP_NUM_THREADS", 1, 4096)
                           .value_or(std::max(1, usable_cores() / std::max(options_.workers, 1))));
  if (options_.workers == 0) {
    at::set_num_threads(std::min(threads, at::get_num_threads()));
    return;
  }
  worker_pool_.emplace(
      WorkerSetup{options_.worker_command, options_.libraries, threads, options_.call_timeout,
                  most_output_bytes, share_arena(pool->arena, options_.device)},
      options_.workers, log_);
  // The cores are the workers'.
  at::set_num_threads(1);
}

}  // namespace torchrig::detail
