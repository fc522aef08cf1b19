#include "torchrig/io/contents.h"

namespace torchrig::detail {

std::string Unreadable::sentence() const {
  return (name.empty() ? "it" : quote(name)) + " is " + what;
}

void Contents::require_whole(const std::filesystem::path& path) const {
  if (!unreadable.empty()) {
    std::vector<std::string> others;
    for (size_t i = 1; i < unreadable.size(); ++i) others.push_back(quote(unreadable[i].name));
    fail_on(path, unreadable[0].sentence(), '.',
            others.empty() ? "" : " Nor can these be read: " + comma_list(others, 10) + '.',
            sections.empty()
                ? ""
                : " To use one entry of the file, choose it with LoadOptions::key, or --key.");
  }
  if (has_only_other_values) {
    fail_on(path, "it has no tensors, only other values",
            notes.empty() ? "" : " (" + notes[0] + ')',
            ". Give the file of the weights, or read this one with load_object().");
  }
}

NameIndex::NameIndex(const std::vector<StoredTensor>& tensors) : tensors_(&tensors) {
  by_hash_.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors)
    by_hash_.emplace_back(std::hash<std::string_view>()(tensor.name), by_hash_.size());
  std::ranges::sort(by_hash_, {}, &std::pair<size_t, size_t>::first);
}

std::optional<size_t> NameIndex::find(std::string_view name) const {
  for (const auto& [hash, index] : std::ranges::equal_range(
           by_hash_, std::hash<std::string_view>()(name), {}, &std::pair<size_t, size_t>::first)) {
    if ((*tensors_)[index].name == name) return index;
  }
  return std::nullopt;
}

const std::string* NameIndex::repeated() const {
  for (size_t i = 1; i < by_hash_.size(); ++i) {
    const std::string& name = (*tensors_)[by_hash_[i].second].name;
    if (by_hash_[i - 1].first == by_hash_[i].first && find(name) != by_hash_[i].second)
      return &name;
  }
  return nullptr;
}

}  // namespace torchrig::detail
