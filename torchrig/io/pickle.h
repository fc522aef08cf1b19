#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace torchrig::detail {

/// A value in a pickle, as inert data: a call is only a record of what would have been called.
struct PickleValue {
  enum class Kind : uint8_t {
    None,
    Bool,
    Int,
    Float,
    String,
    Bytes,
    BigInt,      ///< Too large for int64_t; `text` has its bytes, or digits if `integer` is 1.
    Sequence,    ///< A tuple, list or set, in `items`.
    Dict,        ///< Keys and values alternate in `items`.
    Global,      ///< `text` is the module, a line break, and the name.
    Call,        ///< `callee(*arguments)`, then given `state` and the dict entries in `items`.
    Persistent,  ///< A reference to data outside the pickle, described by `arguments`.
  };
  Kind kind = Kind::None;
  bool is_tuple = false;  ///< For a Call: whether it is a class's __new__, as for a named tuple.
  int64_t integer = 0;    ///< For a Float, its bits.
  std::string_view text = {};
  std::vector<PickleValue*> items = {};
  const PickleValue* callee = nullptr;
  const PickleValue* arguments = nullptr;
  const PickleValue* state = nullptr;
  PickleValue* appended = nullptr;  ///< A Sequence of what was appended to a Call.

  bool is_global(std::string_view module, std::string_view name) const;
  bool calls(std::string_view module, std::string_view name) const;
  /// Whether it is copyreg._reconstructor(class, base, value), as protocols 0 and 1 make objects.
  bool is_reconstructed() const;
  /// "module.name" for a Global, or for the class or function that makes a Call.
  std::string class_name() const;
  /// The value of a string key among `items`, or null.
  const PickleValue* find(std::string_view key) const;
};

/// Reads pickles of protocol 0 to 5, one after another. It executes nothing. The values may form
/// cycles, point into `bytes`, and live as long as the reader.
class PickleReader {
 public:
  static constexpr size_t kMaxValues = 3'000'000;

  PickleReader(std::string_view bytes, std::filesystem::path source, size_t max_values = kMaxValues)
      : bytes_(bytes), source_(std::move(source)), max_values_(max_values) {}

  const PickleValue& next();
  size_t position() const { return position_; }
  const std::deque<PickleValue>& values() const { return values_; }

 private:
  bool read_atom(uint8_t opcode);
  bool read_text_atom(uint8_t opcode);
  bool read_container(uint8_t opcode);
  bool read_object(uint8_t opcode);
  bool read_bookkeeping(uint8_t opcode);

  [[noreturn]] void damaged(std::string_view what) const;
  std::string_view take(uint64_t count);
  std::string_view take_line();
  uint64_t take_unsigned(size_t width);
  void push_integer(std::string_view bytes);
  void push_global(std::string_view text);
  void push_printed_reference(std::string_view line);
  void push(PickleValue value);
  PickleValue* top() const;
  PickleValue* pop();
  std::vector<PickleValue*> pop_many(size_t count);
  std::vector<PickleValue*> pop_to_mark();
  void extend(const std::vector<PickleValue*>& items, bool pairs);
  void remember(uint64_t index);
  void recall(uint64_t index);

  std::string_view bytes_;
  std::filesystem::path source_;
  size_t max_values_;
  size_t position_ = 0;
  std::deque<PickleValue> values_;
  std::deque<std::string> names_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::vector<PickleValue*> memo_;
};

}  // namespace torchrig::detail
