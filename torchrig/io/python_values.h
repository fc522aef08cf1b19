#pragma once

#include <optional>

#include <ATen/core/ivalue.h>

#include "torchrig/io/pickle.h"

// What the values in a pickle would be in Python, whichever version or protocol wrote them.
namespace torchrig::detail {

using PickleItems = std::vector<PickleValue*>;

/// The value without the call in which TorchScript wraps a typed container.
const PickleValue& without_type_tag(const PickleValue& value);

/// The keys and values, in turn, of a dict or of a subclass of it.
std::optional<PickleItems> dict_entries(const PickleValue& value);

struct PythonSequence {
  const PickleItems* items;
  bool is_tuple;
};
/// The items of a list, tuple, set or deque, or of a subclass of one.
std::optional<PythonSequence> sequence_of(const PickleValue& value);

/// The names and values, in turn, of an object's attributes, if that is all that its state is.
std::optional<PickleItems> attributes_of(const PickleValue& object);

/// A sequence of at most kMaxDimensions integers, such as a torch.Size.
std::optional<std::vector<int64_t>> dimensions_of(const PickleValue& value);

/// Bytes, which protocols before 3 write as text.
struct PythonBytes {
  std::string_view stored;
  /// Whether each byte is stored as the character with its number.
  bool is_text = false;
  std::string decode() const;
};
std::optional<PythonBytes> python_bytes(const PickleValue& value);

/// The nearest IValue of what is not a container: a number, also NumPy's, text, bytes, a dtype, a
/// device or a path.
std::optional<c10::IValue> plain_value(const PickleValue& value);

/// The objects that a walk has passed over: a few lines, however many they are.
class SkippedObjects {
 public:
  void add(const std::string& name, const std::string& class_name);
  std::vector<std::string> lines() const;

 private:
  struct Kind {
    std::string class_name;
    std::string first;
    int64_t count = 0;
  };
  std::vector<Kind> kinds_;
  int64_t others_ = 0;
};

/// Keeps a walk of a pickle within bounds, however its values refer to each other.
class WalkLimits {
 public:
  WalkLimits(std::filesystem::path source, size_t pickle_size);

  /// False for a container that holds itself. Otherwise leave() must follow.
  bool enter(const PickleValue& value);
  void leave() { path_.pop_back(); }
  size_t depth() const { return path_.size(); }

  /// Charges for a visit, and for the text that it makes.
  void spend(size_t text_bytes);

 private:
  std::filesystem::path source_;
  std::vector<const PickleValue*> path_;
  size_t budget_;
  size_t spent_ = 0;
};

}  // namespace torchrig::detail
