#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace torchrig::detail {

/// The variable's value without surrounding white space. An empty variable counts as unset.
std::optional<std::string> env_text(const char* name);

/// Throws unless the variable is unset, or a whole number from `low` to `high`.
std::optional<int64_t> env_integer(const char* name, int64_t low, int64_t high);

/// Reads 1, true, on or yes, and their opposites, in any case. Unset is false.
bool env_flag(const char* name);

/// The cores that this process may use, within its affinity and its cgroups' quotas.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace torchrig::detail
