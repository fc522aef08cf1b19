#include "torchrig/cpu/processor.h"

#include <sys/auxv.h>

#include <ATen/Version.h>

namespace torchrig::detail {

#if defined(__x86_64__)

std::optional<InstructionSet> instruction_set() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return InstructionSet::kAvx512;
  return capability == "AVX2" ? std::optional(InstructionSet::kAvx2) : std::nullopt;
}

bool products_gain_here() {
  if (__builtin_cpu_is("amd") != 0) return instruction_set() == InstructionSet::kAvx2;
  // Xeons have float16 instructions from Sapphire Rapids on.
  return __builtin_cpu_is("intel") != 0 && instruction_set() == InstructionSet::kAvx512 &&
         has_instructions_for(c10::kHalf);
}

bool has_instructions_for(c10::ScalarType half) {
  return (half == c10::kBFloat16 ? __builtin_cpu_supports("avx512bf16")
                                 : __builtin_cpu_supports("avx512fp16")) != 0;
}

#elif defined(__aarch64__)

std::optional<InstructionSet> instruction_set() {
  return InstructionSet::kNeon;
}

bool products_gain_here() {
  return false;
}

bool has_instructions_for(c10::ScalarType half) {
  return (half == c10::kBFloat16 ? ::getauxval(AT_HWCAP2) & HWCAP2_BF16
                                 : ::getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0;
}

#else

std::optional<InstructionSet> instruction_set() {
  return std::nullopt;
}

bool products_gain_here() {
  return false;
}

bool has_instructions_for(c10::ScalarType /*half*/) {
  return false;
}

#endif

}  // namespace torchrig::detail
