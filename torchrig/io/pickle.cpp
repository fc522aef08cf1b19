#include "torchrig/io/pickle.h"

#include <algorithm>
#include <cstring>

#include "torchrig/io/file.h"
#include "torchrig/io/pickle_opcodes.h"

namespace torchrig::detail {

using Kind = PickleValue::Kind;

bool PickleValue::is_global(std::string_view module, std::string_view name) const {
  return kind == Kind::Global && text.size() == module.size() + 1 + name.size() &&
         text.starts_with(module) && text[module.size()] == '\n' && text.ends_with(name);
}

bool PickleValue::calls(std::string_view module, std::string_view name) const {
  return kind == Kind::Call && callee->is_global(module, name);
}

bool PickleValue::is_reconstructed() const {
  return (calls("copyreg", "_reconstructor") || calls("copy_reg", "_reconstructor")) &&
         arguments->items.size() == 3;
}

std::string PickleValue::class_name() const {
  const PickleValue& made_by = kind == Kind::Call ? *callee : *this;
  const PickleValue& named = is_reconstructed() ? *arguments->items[0] : made_by;
  std::string name(named.kind == Kind::Global ? named.text : "object");
  std::ranges::replace(name, '\n', '.');
  return name;
}

const PickleValue* PickleValue::find(std::string_view key) const {
  if (kind != Kind::Dict && kind != Kind::Call) return nullptr;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i]->kind == Kind::String && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

const PickleValue& PickleReader::next() {
  stack_.clear();
  marks_.clear();
  memo_.clear();
  for (size_t steps = 0; steps < 4 * max_values_; ++steps) {
    const auto code = static_cast<uint8_t>(take_unsigned(1));
    if (code == opcode::kStop) return *pop();
    if (!read_bookkeeping(code) && !read_atom(code) && !read_container(code) &&
        !read_object(code) && !read_text_atom(code)) {
      damaged(concat("the unknown opcode ", int{code}));
    }
  }
  fail_on(source_, "its pickle is past the limit of ", format_count(max_values_), " values.");
}

bool PickleReader::read_atom(uint8_t opcode) {
  using namespace opcode;
  const auto push_text = [&](Kind kind, size_t width) {
    push({.kind = kind, .text = take(take_unsigned(width))});
  };
  switch (opcode) {
    case kNone:
      push({});
      break;
    case kNewTrue:
      push({.kind = Kind::Bool, .integer = 1});
      break;
    case kNewFalse:
      push({.kind = Kind::Bool});
      break;
    case kBinInt1:
      push({.kind = Kind::Int, .integer = static_cast<int64_t>(take_unsigned(1))});
      break;
    case kBinInt2:
      push({.kind = Kind::Int, .integer = static_cast<int64_t>(take_unsigned(2))});
      break;
    case kBinInt:
      push_integer(take(4));
      break;
    case kLong1:
      push_integer(take(take_unsigned(1)));
      break;
    case kLong4:
      push_integer(take(take_unsigned(4)));
      break;
    case kBinFloat:
      push({.kind = Kind::Float,
            .integer = static_cast<int64_t>(__builtin_bswap64(take_unsigned(8)))});
      break;
    case kShortBinUnicode:
    case kShortBinString:
      push_text(Kind::String, 1);
      break;
    case kBinUnicode:
    case kBinString:
      push_text(Kind::String, 4);
      break;
    case kBinUnicode8:
      push_text(Kind::String, 8);
      break;
    case kShortBinBytes:
      push_text(Kind::Bytes, 1);
      break;
    case kBinBytes:
      push_text(Kind::Bytes, 4);
      break;
    case kBinBytes8:
    case kByteArray8:
      push_text(Kind::Bytes, 8);
      break;
    default:
      return false;
  }
  return true;
}

bool PickleReader::read_container(uint8_t opcode) {
  using namespace opcode;
  const auto push_tuple = [&](std::vector<PickleValue*> items) {
    push({.kind = Kind::Sequence, .is_tuple = true, .items = std::move(items)});
  };
  switch (opcode) {
    case kEmptyTuple:
      push_tuple({});
      break;
    case kTuple1:
    case kTuple2:
    case kTuple3:
      push_tuple(pop_many(opcode - kTuple1 + 1));
      break;
    case kTuple:
      push_tuple(pop_to_mark());
      break;
    case kList:
    case kFrozenSet:
      push({.kind = Kind::Sequence, .items = pop_to_mark()});
      break;
    case kDict: {
      const auto entries = pop_to_mark();
      push({.kind = Kind::Dict});
      extend(entries, true);
      break;
    }
    case kEmptyList:
    case kEmptySet:
      push({.kind = Kind::Sequence});
      break;
    case kEmptyDict:
      push({.kind = Kind::Dict});
      break;
    case kAppend:
      extend(pop_many(1), false);
      break;
    case kAppends:
    case kAddItems:
      extend(pop_to_mark(), false);
      break;
    case kSetItem:
      extend(pop_many(2), true);
      break;
    case kSetItems:
      extend(pop_to_mark(), true);
      break;
    default:
      return false;
  }
  return true;
}

bool PickleReader::read_object(uint8_t opcode) {
  using namespace opcode;
  switch (opcode) {
    case kGlobal:
    case kInst: {
      const std::string_view module = take_line();
      push_global({module.data(), module.size() + 1 + take_line().size()});
      if (opcode == kGlobal) break;
      const PickleValue* type = pop();
      push({.kind = Kind::Sequence, .is_tuple = true, .items = pop_to_mark()});
      push({.kind = Kind::Call, .callee = type, .arguments = pop()});
      break;
    }
    case kStackGlobal: {
      const auto parts = pop_many(2);
      push_global(names_.emplace_back(
          concat(parts[0]->text.substr(0, 100), '\n', parts[1]->text.substr(0, 100))));
      break;
    }
    case kReduce:
    case kNewObj:
    case kNewObjEx: {
      auto parts = pop_many(opcode == kNewObjEx ? 3 : 2);
      if (opcode == kNewObjEx && !parts[2]->items.empty()) {
        push({.kind = Kind::Sequence, .is_tuple = true, .items = {parts[1], parts[2]}});
        parts[1] = pop();
      }
      push({.kind = Kind::Call,
            .is_tuple = opcode == kNewObj,
            .callee = parts[0],
            .arguments = parts[1]});
      break;
    }
    case kObj: {
      const auto parts = pop_to_mark();
      if (parts.empty()) damaged("an object without a class");
      push({.kind = Kind::Sequence, .is_tuple = true, .items = {parts.begin() + 1, parts.end()}});
      push({.kind = Kind::Call, .callee = parts[0], .arguments = pop()});
      break;
    }
    case kBuild: {
      const PickleValue* state = pop();
      top()->state = state;
      break;
    }
    case kBinPersId:
      push({.kind = Kind::Persistent, .arguments = pop()});
      break;
    default:
      return false;
  }
  return true;
}

bool PickleReader::read_bookkeeping(uint8_t opcode) {
  using namespace opcode;
  switch (opcode) {
    case kProto:
      take(1);
      break;
    case kFrame:
      take(8);
      break;
    case kMark:
      if (marks_.size() > 4 * kMaxNesting) {
        fail_on(source_, "its contents nest past the limit of ", kMaxNesting, '.');
      }
      marks_.push_back(stack_.size());
      break;
    case kPop:
      if (!marks_.empty() && marks_.back() == stack_.size()) {
        marks_.pop_back();
      } else {
        pop();
      }
      break;
    case kDup:
      stack_.push_back(top());
      break;
    case kReadOnlyBuffer:
      break;
    case kPopMark:
      pop_to_mark();
      break;
    case kBinPut:
      remember(take_unsigned(1));
      break;
    case kLongBinPut:
      remember(take_unsigned(4));
      break;
    case kMemoize:
      remember(memo_.size());
      break;
    case kBinGet:
    case kLongBinGet:
      recall(take_unsigned(opcode == kBinGet ? 1 : 4));
      break;
    default:
      return false;
  }
  return true;
}

void PickleReader::damaged(std::string_view what) const {
  fail_on(source_, "its pickle has ", what, " at byte ", position_,
          ". The file is truncated or damaged; get a fresh copy.");
}

std::string_view PickleReader::take(uint64_t count) {
  if (count > bytes_.size() - position_) damaged("an early end");
  position_ += count;
  return bytes_.substr(position_ - count, count);
}

std::string_view PickleReader::take_line() {
  const size_t length = bytes_.substr(position_).find('\n');
  if (length == std::string_view::npos) damaged("a line without an end");
  return take(length + 1).substr(0, length);
}

uint64_t PickleReader::take_unsigned(size_t width) {
  uint64_t value = 0;
  std::memcpy(&value, take(width).data(), width);
  return value;
}

void PickleReader::push_integer(std::string_view bytes) {
  if (bytes.size() > sizeof(int64_t)) {
    push({.kind = Kind::BigInt, .text = bytes});
    return;
  }
  int64_t value = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  push({.kind = Kind::Int, .integer = value});
}

void PickleReader::push_global(std::string_view text) {
  push({.kind = Kind::Global, .text = text.substr(0, 400)});
}

void PickleReader::push(PickleValue value) {
  if (values_.size() >= max_values_) {
    fail_on(source_, "its pickle is past the limit of ", format_count(max_values_), " values.");
  }
  stack_.push_back(&values_.emplace_back(std::move(value)));
}

PickleValue* PickleReader::top() const {
  if (stack_.empty()) damaged("an operation without an operand");
  return stack_.back();
}

PickleValue* PickleReader::pop() {
  PickleValue* value = top();
  stack_.pop_back();
  return value;
}

std::vector<PickleValue*> PickleReader::pop_many(size_t count) {
  if (count > stack_.size()) damaged("an operation without an operand");
  std::vector<PickleValue*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

std::vector<PickleValue*> PickleReader::pop_to_mark() {
  if (marks_.empty() || marks_.back() > stack_.size()) damaged("a list without a start");
  const size_t count = stack_.size() - marks_.back();
  marks_.pop_back();
  return pop_many(count);
}

void PickleReader::extend(const std::vector<PickleValue*>& items, bool pairs) {
  PickleValue* target = top();
  if (target->kind == Kind::Call && !pairs) {
    if (target->appended == nullptr) {
      push({.kind = Kind::Sequence});
      target->appended = pop();
    }
    target = target->appended;
  }
  const bool fits =
      pairs ? items.size() % 2 == 0 && (target->kind == Kind::Dict || target->kind == Kind::Call)
            : target->kind == Kind::Sequence;
  if (!fits) damaged("items without a container");
  target->items.insert(target->items.end(), items.begin(), items.end());
}

// Picklers number their memo in order, so a far index is damage, and must not size the table.
void PickleReader::remember(uint64_t index) {
  if (index > values_.size() + 256) damaged("a reference to nothing");
  if (index >= memo_.size()) memo_.resize(index + 1);
  memo_[index] = top();
}

void PickleReader::recall(uint64_t index) {
  if (index >= memo_.size() || memo_[index] == nullptr) damaged("a reference to nothing");
  stack_.push_back(memo_[index]);
}

}  // namespace torchrig::detail
