#pragma once

#include <string>
#include <vector>

namespace torchrig::detail {

/// The whole life of a worker process. Returns its exit status.
int run_worker();

/// LLVM's OpenMP keeps a file in /dev/shm for each process, which would outlive one that is killed.
void remove_openmp_file();

/// Loads libraries that register operators.
void load_libraries(const std::vector<std::string>& paths);

}  // namespace torchrig::detail
