#include "torchrig/cpu/tuning.h"

#include <atomic>
#include <mutex>

#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"
#include "torchrig/cpu/allocator.h"
#include "torchrig/cpu/direct_gradients.h"
#include "torchrig/cpu/processor.h"
#include "torchrig/cpu/products.h"

namespace torchrig {
namespace {

enum class KernelChoice : uint8_t { kAuto, kStock, kOwn };

KernelChoice kernel_choice() {
  const std::string text = detail::env_text("TORCHRIG_KERNELS").value_or("auto");
  const std::string choice = detail::lower_case(text);
  if (choice == "auto") return KernelChoice::kAuto;
  if (choice == "stock") return KernelChoice::kStock;
  if (choice == "torchrig") return KernelChoice::kOwn;
  detail::fail("TORCHRIG_KERNELS is ", detail::quote(text), ". Set it to auto, stock or torchrig.");
}

detail::ProductKernel kernel_for(KernelChoice choice) {
  const auto set = detail::instruction_set();
  const bool wanted =
      choice == KernelChoice::kOwn || (choice == KernelChoice::kAuto && detail::measured_bounds());
  return set && wanted ? detail::product_kernel(*set) : nullptr;
}

// How many scopes want each option.
constinit std::mutex tuning_mutex;
int memory_users = 0;
std::atomic<int> kernel_users = 0;
std::atomic<int> tuning_scopes = 0;

}  // namespace

CpuTuning::CpuTuning(const CpuOptions& options) : options_(options) {
  const KernelChoice choice = kernel_choice();
  if (choice == KernelChoice::kStock) options_.fast_kernels = false;
  const std::scoped_lock lock(tuning_mutex);
  if (options_.keep_freed_memory && memory_users++ == 0) detail::use_block_cache(true);
  if (options_.fast_kernels && kernel_users++ == 0) {
    detail::use_product_kernel(kernel_for(choice),
                               detail::measured_bounds().value_or(detail::Bounds::kZen3));
    detail::use_direct_gradients(true);
  }
  ++tuning_scopes;
}

CpuTuning::~CpuTuning() {
  const std::scoped_lock lock(tuning_mutex);
  --tuning_scopes;
  if (options_.keep_freed_memory && --memory_users == 0) detail::use_block_cache(false);
  if (options_.fast_kernels && --kernel_users == 0) {
    detail::use_product_kernel(nullptr);
    detail::use_direct_gradients(false);
  }
}

bool detail::wants_stock_kernels() {
  return kernel_choice() == KernelChoice::kStock || (tuning_scopes > 0 && kernel_users == 0);
}

bool detail::has_fast_kernels() {
  return kernel_users.load(std::memory_order_relaxed) > 0;
}

std::string detail::describe_kernels() {
  const KernelChoice choice = kernel_choice();
  if (choice == KernelChoice::kStock) return "stock, as TORCHRIG_KERNELS says";
  const auto set = instruction_set();
  if (!set || kernel_for(KernelChoice::kOwn) == nullptr)
    return "stock products, as torchrig has none for this processor; direct gradients";
  if (kernel_for(choice) == nullptr) {
    return "stock products, as torchrig's are not measured on this kind of processor "
           "(TORCHRIG_KERNELS=torchrig tries them); direct gradients";
  }
  constexpr std::array kNames{"AVX2", "AVX-512", "NEON"};
  return concat("torchrig's products for ", kNames[static_cast<size_t>(*set)],
                "; direct gradients");
}

}  // namespace torchrig
