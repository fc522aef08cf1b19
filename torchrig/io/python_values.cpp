#include "torchrig/io/python_values.h"

#include <bit>

#include "torchrig/io/file.h"
#include "torchrig/io/numpy_values.h"

namespace torchrig::detail {
namespace {

using PyKind = PickleValue::Kind;

bool is_builtin(const PickleValue& value, std::string_view name) {
  return value.is_global("builtins", name) || value.is_global("__builtin__", name);
}

bool calls_builtin(const PickleValue& value, std::string_view name) {
  return value.kind == PyKind::Call && is_builtin(*value.callee, name);
}

// Protocols 0 and 1 make an object from its class, a built-in base, and the base's value.
const PickleValue* value_of_base(const PickleValue& value) {
  return value.is_reconstructed() ? value.arguments->items[2] : nullptr;
}

std::optional<c10::IValue> plain_call(const PickleValue& value) {
  const PickleItems& arguments = value.arguments->items;
  if (const auto bytes = python_bytes(value)) return bytes->decode();
  if (auto number = numpy_scalar(value)) return number;
  if (value.calls("numpy", "dtype") && !arguments.empty()) return std::string(arguments[0]->text);
  if (calls_builtin(value, "complex") && arguments.size() == 2) {
    return c10::complex<double>(std::bit_cast<double>(arguments[0]->integer),
                                std::bit_cast<double>(arguments[1]->integer));
  }
  const bool is_path =
      value.callee->text.starts_with("pathlib") && value.callee->text.ends_with("Path");
  const bool is_named =
      value.calls("torch", "device") || value.calls("torch.serialization", "_get_layout");
  if (!is_path && !is_named) return std::nullopt;
  std::string text;
  for (const PickleValue* part : arguments) {
    if (!text.empty() && !text.ends_with('/')) text += is_path ? '/' : ':';
    text += part->kind == PyKind::Int ? std::to_string(part->integer) : part->text.substr(0, 4096);
    if (text.size() > 4096) return std::nullopt;
  }
  return text.empty() ? "." : text;
}

}  // namespace

const PickleValue& without_type_tag(const PickleValue& value) {
  const bool tagged = value.kind == PyKind::Call && !value.arguments->items.empty() &&
                      value.callee->text.starts_with("torch.jit._pickle\n");
  return tagged ? *value.arguments->items[0] : value;  // NOLINT(*-return-const-ref-from-parameter)
}

std::optional<PickleItems> dict_entries(const PickleValue& value) {
  if (value.kind == PyKind::Dict) return value.items;
  if (value.kind != PyKind::Call) return std::nullopt;
  if (!value.items.empty()) return value.items;
  if (const PickleValue* base = value_of_base(value); base != nullptr && base->kind == PyKind::Dict)
    return base->items;
  const PickleItems& arguments = value.arguments->items;
  if (value.calls("collections", "Counter") && arguments.size() == 1) return arguments[0]->items;
  if (value.calls("collections", "defaultdict")) return PickleItems();
  if (!value.calls("collections", "OrderedDict")) return std::nullopt;
  PickleItems entries;
  if (arguments.size() == 1) {  // Python 2 passes a list of pairs.
    for (const PickleValue* pair : arguments[0]->items) {
      if (pair->items.size() != 2) break;
      entries.insert(entries.end(), pair->items.begin(), pair->items.end());
    }
  }
  return entries;
}

std::optional<PythonSequence> sequence_of(const PickleValue& value) {
  if (value.kind == PyKind::Sequence) return PythonSequence{&value.items, value.is_tuple};
  if (value.kind != PyKind::Call) return std::nullopt;
  if (value.appended != nullptr) return PythonSequence{&value.appended->items, false};
  if (const PickleValue* base = value_of_base(value);
      base != nullptr && base->kind == PyKind::Sequence)
    return PythonSequence{&base->items, base->is_tuple};
  const PickleItems& arguments = value.arguments->items;
  const bool is_size = value.calls("torch", "Size");
  if (is_size || calls_builtin(value, "set") || calls_builtin(value, "frozenset") ||
      value.calls("collections", "deque")) {
    return PythonSequence{arguments.empty() ? &arguments : &arguments[0]->items, is_size};
  }
  // A named tuple is made from its items.
  if (value.is_tuple && !arguments.empty() && value.state == nullptr)
    return PythonSequence{&arguments, true};
  return std::nullopt;
}

std::optional<PickleItems> attributes_of(const PickleValue& object) {
  if (object.state == nullptr) return PickleItems();
  const PickleValue& state = without_type_tag(*object.state);
  if (state.kind == PyKind::Dict) return state.items;
  // A class with __slots__ has a pair of dicts, of which the first may be None.
  if (state.kind != PyKind::Sequence || state.items.size() != 2 ||
      state.items[1]->kind != PyKind::Dict ||
      (state.items[0]->kind != PyKind::Dict && state.items[0]->kind != PyKind::None))
    return std::nullopt;
  PickleItems all = state.items[0]->items;
  all.insert(all.end(), state.items[1]->items.begin(), state.items[1]->items.end());
  return all;
}

std::optional<std::vector<int64_t>> dimensions_of(const PickleValue& value) {
  const auto sequence = sequence_of(without_type_tag(value));
  if (!sequence || sequence->items->size() > kMaxDimensions) return std::nullopt;
  std::vector<int64_t> dimensions;
  for (const PickleValue* item : *sequence->items) {
    if (item->kind != PyKind::Int) return std::nullopt;
    dimensions.push_back(item->integer);
  }
  return dimensions;
}

std::string PythonBytes::decode() const {
  if (!is_text) return std::string(stored);
  std::string bytes;
  bytes.reserve(stored.size());
  std::string_view rest = stored;
  while (const auto character = take_character(rest)) bytes += static_cast<char>(*character);
  return bytes;
}

std::optional<PythonBytes> python_bytes(const PickleValue& given) {
  const bool wraps = calls_builtin(given, "bytes") || calls_builtin(given, "bytearray");
  if (wraps && given.arguments->items.empty()) return PythonBytes();
  const PickleValue& value =
      wraps && given.arguments->items.size() == 1 ? *given.arguments->items[0] : given;
  // Python 2 has one type for text and bytes.
  if (value.kind == PyKind::Bytes || value.kind == PyKind::String) return PythonBytes{value.text};
  if ((wraps || value.calls("_codecs", "encode")) && value.kind == PyKind::Call &&
      value.arguments->items.size() == 2 && value.arguments->items[1]->text.starts_with("latin"))
    return PythonBytes{value.arguments->items[0]->text, true};
  return std::nullopt;
}

std::optional<c10::IValue> plain_value(const PickleValue& value) {
  switch (value.kind) {
    case PyKind::None:
      return c10::IValue();
    case PyKind::Bool:
      return value.integer != 0;
    case PyKind::Int:
      return value.integer;
    case PyKind::Float:
      return std::bit_cast<double>(value.integer);
    case PyKind::String:
    case PyKind::Bytes:
      return std::string(value.text);
    case PyKind::Global:  // Such as a dtype.
      if (value.text.starts_with("torch\n")) return value.class_name();
      return std::nullopt;
    case PyKind::Call:
      return plain_call(value);
    default:
      return std::nullopt;
  }
}

void SkippedObjects::add(const std::string& name, const std::string& class_name) {
  constexpr size_t kMostKinds = 8;
  if (const auto known = std::ranges::find(kinds_, class_name, &Kind::class_name);
      known != kinds_.end()) {
    ++known->count;
  } else if (kinds_.size() < kMostKinds) {
    kinds_.push_back({class_name, name, 1});
  } else {
    ++others_;
  }
}

std::vector<std::string> SkippedObjects::lines() const {
  std::vector<std::string> lines;
  lines.reserve(kinds_.size() + 1);
  for (const Kind& kind : kinds_) {
    lines.push_back(
        concat("skipped ", kind.first.empty() ? "the file's value" : quote(kind.first),
               ", an object of ", escape(kind.class_name),
               kind.count > 1 ? concat(", and ", format_count(kind.count - 1), " more") : ""));
  }
  if (others_ > 0)
    lines.push_back(concat("skipped ", format_count(others_), " objects of other classes"));
  return lines;
}

// A pickle can refer to a value twice, so a small one can unfold without bound.
WalkLimits::WalkLimits(std::filesystem::path source, size_t pickle_size)
    : source_(std::move(source)),
      budget_(std::min((8 << 20) + (400 * pickle_size),
                       (64 * PickleReader::kMaxValues) + (2 * pickle_size))) {}

bool WalkLimits::enter(const PickleValue& value) {
  if (std::ranges::find(path_, &value) != path_.end()) return false;
  if (path_.size() >= kMaxNesting)
    fail_on(source_, "its contents nest past the limit of ", kMaxNesting, '.');
  path_.push_back(&value);
  return true;
}

void WalkLimits::spend(size_t text_bytes) {
  spent_ += 64 + text_bytes;
  if (spent_ > budget_) {
    fail_on(source_, "its contents unfold past the limit of ",
            format_count(static_cast<int64_t>(budget_ / 64)), " values for a pickle of its size.");
  }
}

}  // namespace torchrig::detail
