#include "torchrig/checkpoint/run.h"

#include <ranges>

#include "torchrig/checkpoint/manifest.h"

namespace torchrig::detail {

Run::Run(std::vector<CheckpointPart> parts) {
  std::map<std::string, int> counts;
  for (CheckpointPart& part : parts) {
    const int count = ++counts[part.kind];
    std::string name = count == 1 ? part.kind : concat(part.kind, count);
    parts_.emplace(std::move(name), std::move(part));
  }
}

void Run::add(const std::string& name, CheckpointPart part) {
  // It becomes the name of a file.
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789_-";
  const std::string lower = lower_case(name);
  if (lower.empty() || lower.size() > 100 ||
      lower.find_first_not_of(kAllowed) != std::string::npos || lower == kCommonStem ||
      lower.starts_with("rank-")) {
    fail("A part cannot be named ", quote(name), ". Use up to 100 letters, digits, _ and -, other ",
         "than \"state\" and names that start with \"rank-\".");
  }
  for (const std::string& taken : parts_ | std::views::keys) {
    if (lower_case(taken) == lower)
      fail("There is a part named ", quote(taken), " already. Choose another name.");
  }
  part.may_be_new = true;
  parts_.emplace(name, std::move(part));
}

void Run::track(const std::string& name, CheckpointPart access, bool is_plain) {
  if (name.starts_with('$') ||
      !values_.emplace(name, TrackedValue(name, std::move(access), is_plain)).second)
    fail("The name ", quote(name), " is tracked already, or starts with $. Choose another.");
}

void Run::note_start_of_values() {
  if (std::exchange(has_noted_start_, true)) return;
  for (auto& entry : values_) entry.second.note_start();
}

void Run::require_ready() const {
  for (const CheckpointPart& part : parts_ | std::views::values) {
    if (part.ema && part.ema->is_applied()) {
      fail(
          "The module has an Ema's averages in place of its own weights. End the scope of apply() ",
          "before you save or resume.");
    }
  }
}

}  // namespace torchrig::detail
