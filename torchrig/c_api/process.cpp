#ifdef _OPENMP
#include <omp.h>
#endif

#include <atomic>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "torchrig/c_api/boundary.h"

namespace torchrig::c_api {
namespace {

// 0 leaves the choice to LibTorch.
std::atomic<int> chosen_thread_count = 0;

#ifdef _OPENMP
int openmp_threads() {
  return omp_get_max_threads();
}
void set_openmp_threads(int count) {
  if (count != omp_get_max_threads()) omp_set_num_threads(count);
}
#else
int openmp_threads() {
  return 1;
}
void set_openmp_threads(int /*count*/) {}
#endif

}  // namespace

OwnThreadCount::OwnThreadCount() : of_program_(openmp_threads()) {
  // This first call has LibTorch set the thread up.
  thread_local int own = at::get_num_threads();
  if (const int chosen = chosen_thread_count; chosen != 0 && chosen != own) {
    at::set_num_threads(chosen);
    own = chosen;
  }
  set_openmp_threads(own);
}

OwnThreadCount::~OwnThreadCount() {
  set_openmp_threads(of_program_);
}

void OwnThreadCount::set(int count) {
  chosen_thread_count = count;
}

}  // namespace torchrig::c_api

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
    OwnThreadCount::set(count);
  });
}

torchrig_status torchrig_manual_seed(uint64_t seed) {
  return guarded(__func__, [&] { at::manual_seed(seed); });
}
