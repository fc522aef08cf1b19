#pragma once

#include <functional>
#include <source_location>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace torchrig {

using WarningHandler = std::function<void(const std::string& message)>;

/// Sends all of torchrig's warnings to `handler`, from whichever thread raises them, and returns
/// the handler that it replaces. An empty handler restores the default, which prints to stderr.
WarningHandler set_warning_handler(WarningHandler handler);

/// Warns on this rank.
void warn(const std::string& message);

/// Warns on rank zero, and does nothing on the others.
void rank_zero_warn(const std::string& message);

/// Warns on rank zero that `old_name` is deprecated, once for each call site.
void rank_zero_deprecation(std::string_view old_name, std::string_view replacement,
                           std::source_location site = std::source_location::current());

/// Whether this process is rank zero. Before a World exists, the launcher's variables decide.
bool is_rank_zero();

namespace detail {
/// Records the rank that a World found. A negative one goes back to the launcher's variables.
void set_process_rank(int rank);
/// Warns on this rank, unless this very message was given before.
void warn_once(const std::string& message);
/// Warns on rank zero, unless this very message was given before.
void rank_zero_warn_once(const std::string& message);
}  // namespace detail

}  // namespace torchrig
#pragma GCC visibility pop
