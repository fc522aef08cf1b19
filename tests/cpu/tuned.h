#pragma once

#include <cstdlib>
#include <optional>

#include "tests/support/support.h"
#include "torchrig/cpu/processor.h"
#include "torchrig/cpu/products.h"

/// Sets a variable of the environment while it lives.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    ::setenv(name, value, 1);
  }
  ~Variable() { before_ ? ::setenv(name_, before_->c_str(), 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// Sets the number of LibTorch's threads while it lives.
class Threads {
 public:
  explicit Threads(int count) { at::set_num_threads(count); }
  ~Threads() { at::set_num_threads(before_); }

 private:
  int before_ = at::get_num_threads();
};

/// The result of `work` with torchrig's kernels, on all shapes that they take on any processor.
template <typename Work>
auto tuned(const Work& work) {
  const Variable kernels("TORCHRIG_KERNELS", "torchrig");
  const rig::CpuTuning tuning;
  if (const auto set = rig::detail::instruction_set())
    rig::detail::use_product_kernel(rig::detail::product_kernel(*set));
  return work();
}
