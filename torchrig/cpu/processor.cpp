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

std::optional<Bounds> measured_bounds() {
  const bool is_amd = __builtin_cpu_is("amd") != 0;
  if (is_amd && instruction_set() == InstructionSet::kAvx2) return Bounds::kZen3;
  if (instruction_set() != InstructionSet::kAvx512) return std::nullopt;
  // These instructions came with Zen 5, and with Sapphire Rapids.
  if (is_amd && __builtin_cpu_supports("avx512vp2intersect") != 0) return Bounds::kZen5;
  if (!is_amd && has_instructions_for(c10::kHalf)) return Bounds::kXeon;
  if (__builtin_cpu_is("icelake-server") != 0) return Bounds::kXeon;
  return std::nullopt;
}

bool has_instructions_for(c10::ScalarType half) {
  return (half == c10::kBFloat16 ? __builtin_cpu_supports("avx512bf16")
                                 : __builtin_cpu_supports("avx512fp16")) != 0;
}

bool has_int8_dot_product() {
  return __builtin_cpu_supports("avx512vnni") != 0 && __builtin_cpu_supports("avx512vbmi2") != 0 &&
         __builtin_cpu_supports("avx512bitalg") != 0 && __builtin_cpu_supports("gfni") != 0;
}

#elif defined(__aarch64__)

std::optional<InstructionSet> instruction_set() {
  return InstructionSet::kNeon;
}

std::optional<Bounds> measured_bounds() {
  return std::nullopt;
}

bool has_instructions_for(c10::ScalarType half) {
  return (half == c10::kBFloat16 ? ::getauxval(AT_HWCAP2) & HWCAP2_BF16
                                 : ::getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0;
}

bool has_int8_dot_product() {
  return (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

#else

std::optional<InstructionSet> instruction_set() {
  return std::nullopt;
}

std::optional<Bounds> measured_bounds() {
  return std::nullopt;
}

bool has_instructions_for(c10::ScalarType /*half*/) {
  return false;
}

bool has_int8_dot_product() {
  return false;
}

#endif

}  // namespace torchrig::detail
