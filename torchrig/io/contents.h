#pragma once

#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {

/// Something in a file that has weights, or should, but cannot be read.
struct Unreadable {
  std::string name;
  /// What it is, and the cure.
  std::string what;

  std::string sentence() const;
};

/// What a file holds.
struct Contents {
  std::string format;
  std::vector<StoredTensor> tensors = {};
  std::map<std::string, std::string> metadata = {};
  std::vector<std::string> notes = {};
  /// The top-level entries of a nested checkpoint that hold tensors.
  std::vector<std::string> sections = {};
  std::vector<Unreadable> unreadable = {};
  bool has_only_other_values = false;

  /// Throws unless `tensors` are all the weights that the file has.
  void require_whole(const std::filesystem::path& path) const;
};

/// Finds tensors by name, at 16 bytes each. Tensors that are added later are not in it.
class NameIndex {
 public:
  explicit NameIndex(const std::vector<StoredTensor>& tensors);

  std::optional<size_t> find(std::string_view name) const;
  /// A name that comes twice, or null.
  const std::string* repeated() const;

 private:
  const std::vector<StoredTensor>* tensors_;
  std::vector<std::pair<size_t, size_t>> by_hash_;
};

}  // namespace torchrig::detail
