#pragma once

#include <cstdint>
#include <string>

#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct CpuOptions {
  /// Whether the memory of large tensors is on huge pages, and is kept for reuse when they are
  /// freed. Otherwise each step returns its gradients and activations to the kernel, and faults
  /// them in again.
  bool keep_freed_memory = true;
  /// Whether float32 matrix products with few rows, and the gradients of 3 by 3 convolutions, run
  /// on torchrig's kernels, on processors where those are known to be faster; and whether gradients
  /// are accumulated, and their norms taken, in fewer passes; and whether exported programs infer
  /// with fused operators, as they do outside any scope. All this rounds differently from LibTorch.
  /// TORCHRIG_KERNELS=stock also turns it off.
  bool fast_kernels = true;
};

/// Makes work on the CPU faster for all threads of the process, while it lives. A World holds one,
/// so this is for programs that have none. Each option is on while any scope wants it.
class CpuTuning : detail::Immovable {
 public:
  [[nodiscard]] explicit CpuTuning(const CpuOptions& options = {});
  ~CpuTuning();

  /// What this scope has turned on, after TORCHRIG_KERNELS.
  const CpuOptions& options() const { return options_; }

 private:
  CpuOptions options_;
};

/// The memory of freed tensors that is kept for reuse.
int64_t cached_memory_bytes();

/// Gives that memory back to the system.
void release_cached_memory();

namespace detail {
/// What a CpuTuning with the default options would use here, for `torchrig doctor`.
std::string describe_kernels();
/// Whether TORCHRIG_KERNELS says so, or there are scopes and none of them wants fast kernels.
bool wants_stock_kernels();
/// Whether a scope that wants fast kernels is alive.
bool has_fast_kernels();
}  // namespace detail

}  // namespace torchrig
#pragma GCC visibility pop
