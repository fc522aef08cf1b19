#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "torchrig/pool/model_pool.h"
#include "torchrig/pool/weights.h"

namespace torchrig::detail {

/// A least-squares line through the sizes and times of a model's transfers.
struct TransferCosts {
  double count = 0;
  double bytes = 0;
  double seconds = 0;
  double bytes_squared = 0;
  double product = 0;

  void add(double size, double time) {
    count += 1;
    bytes += size;
    seconds += time;
    bytes_squared += size * size;
    product += size * time;
  }
  double overhead() const {
    const double spread = (count * bytes_squared) - (bytes * bytes);
    const double intercept =
        spread > 0 ? ((seconds * bytes_squared) - (bytes * product)) / spread : 0;
    return std::clamp(intercept, 10e-6, 1e-3);
  }
  double per_byte() const {
    return bytes > 0 ? std::max(seconds / 2, seconds - (count * overhead())) / bytes : 0;
  }
};

/// What a pool knows of one model.
struct PooledModel {
  std::string name;
  bool pipelined = true;
  bool concurrent = false;
  std::unique_ptr<Weights> weights;

  /// Held for a call, so that a model runs one at a time. A concurrent one gives it up once
  /// settled.
  std::mutex call_mutex = {};

  // Guarded by the pool's mutex.
  int calls = 0;  ///< That are running.
  bool pinned = false;
  bool is_lent = false;  ///< To a training task, which uses it outside any call.
  bool maps_files = false;
  /// Set for a call whose compute takes all cores. Copies from memory would only get in its way in
  /// the background, so its own threads do them, just before each use.
  bool copies_on_demand = false;
  bool has_plan = false;
  size_t placed = 0;        ///< How many regions have a place.
  bool is_settled = false;  ///< Whether all regions are bound, and their copies have ended.
  int pending = 0;
  std::optional<Weights::Sources> replacement;  ///< For the next call.
  /// Grows whenever its source may have become another.
  uint64_t generation = 0;
  PoolStats stats;
  std::exception_ptr error = nullptr;  ///< Of a transfer. The next call starts afresh.
  Event last_compute = nullptr;
  TransferCosts costs = {};

  bool is_kept() const { return pinned || is_lent; }
  size_t regions() const { return weights->order().size(); }
};

}  // namespace torchrig::detail
