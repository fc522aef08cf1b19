#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace torchrig::detail {

/// The variable's value without surrounding white space. An empty variable counts as unset.
std::optional<std::string> env_text(const char* name);

/// Throws unless the variable is unset, or a whole number from `low` to `high`.
std::optional<int64_t> env_integer(const char* name, int64_t low, int64_t high);

/// Reads 1, true, on or yes, and their opposites, in any case. Unset is false.
bool env_flag(const char* name);

/// The cores that this process may use, within its affinity and its cgroup's quota.
int usable_cores();

}  // namespace torchrig::detail
