#include "torchrig/graph/layers.h"

#include <ranges>

#include "torchrig/core/warnings.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {

uint32_t Layers::add(const std::string& name) {
  if (const auto known = find(name)) return *known;
  constexpr size_t kLongestName = 2000;
  if (name.size() > kLongestName || std::cmp_greater(std::ranges::count(name, '.'), kMaxNesting))
    fail_on(path_, "the module ", quote(name), " is past the limit of ", kMaxNesting, " levels or ",
            kLongestName, " characters.");
  const size_t dot = name.rfind('.');
  if (dot == 0 || name.ends_with('.'))
    fail_on(path_, "a module has the name ", quote(name), ". The file is damaged.");
  const uint32_t parent = dot == std::string::npos ? 0 : add(name.substr(0, dot));
  all_.push_back({.name = name, .parent = parent});
  return by_name_[name] = all_.size() - 1;
}

std::optional<uint32_t> Layers::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? std::optional(found->second) : std::nullopt;
}

// "L__self__,,Net;L__self__fc,fc,torch.nn.modules.linear.Linear": for each a key, a name and a
// class.
std::vector<uint32_t> Layers::enter(std::string_view stack, const std::string& prefix) {
  std::vector<uint32_t> layers;
  for (const auto piece : std::views::split(stack, ';')) {
    const std::string_view entry(piece.begin(), piece.end());
    std::string text(entry);
    // A module from the front of a list, as in blocks[:2], has "blocks.slice(None, 2, None).0".
    for (size_t at = 0; (at = text.find(".slice(None, ", at)) != std::string::npos;) {
      const size_t end = text.find(')', at);
      if (end == std::string::npos || !text.substr(0, end).ends_with("None")) break;
      text.erase(at, end + 1 - at);
    }
    const size_t first = text.find(',');
    const size_t last = text.rfind(',');
    if (first == last) continue;
    std::string name = prefix + text.substr(first + 1, last - first - 1);
    if (name.ends_with('.')) name.pop_back();
    const auto layer = find(name);
    if (!layer && text.find(".slice(") != std::string::npos)
      rank_zero_warn_once(
          "The exported program reaches some layers through a slice of a list, so they cannot be "
          "chosen by name for eval() or recompute(). Index the list instead.");
    if (!layer) continue;
    if (layers.empty() && *layer != 0) layers.push_back(0);
    layers.push_back(*layer);
    all_[*layer].class_name = entry.substr(entry.find_last_of(".,") + 1);
  }
  return layers;
}

std::string Layers::describe(size_t index) const {
  return index == 0 ? "the root module"
                    : concat(quote(all_[index].name), " (", escape(all_[index].class_name), ')');
}

}  // namespace torchrig::detail
