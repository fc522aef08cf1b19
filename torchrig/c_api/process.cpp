#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "torchrig/c_api/boundary.h"

using namespace torchrig::c_api;

torchrig_status torchrig_version(const char** version) {
  return guarded(__func__, [&] { result(version, "version") = TORCHRIG_VERSION; });
}

torchrig_status torchrig_set_num_threads(int32_t count) {
  return guarded(__func__, [&] {
    // OpenMP ends the process if it cannot start its threads.
    constexpr int32_t kMostThreads = 1024;
    if (count < 1 || count > kMostThreads)
      fail("`count` is ", count, ". Give 1 to ", kMostThreads, '.');
    at::set_num_threads(count);
  });
}

torchrig_status torchrig_manual_seed(uint64_t seed) {
  return guarded(__func__, [&] { at::manual_seed(seed); });
}
