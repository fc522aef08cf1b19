#pragma once

#include <span>

#include "torchrig/c_api.h"
#include "torchrig/core/scope.h"
#include "torchrig/core/text.h"

// What each function of the C interface does at its edge: it checks pointers, and turns exceptions
// into statuses.
namespace torchrig::c_api {

using detail::fail;
using detail::quote;

/// Call in a catch block. Keeps the exception's message for this thread.
torchrig_status report_exception(const char* function) noexcept;

/// LibTorch and the calling program may share OpenMP, which has one number of threads for each
/// calling thread. While this lives, that number is LibTorch's, and afterwards it is the program's
/// again.
class OwnThreadCount : detail::Immovable {
 public:
  [[nodiscard]] OwnThreadCount();
  ~OwnThreadCount();
  /// For all threads, from now on.
  static void set(int count);

 private:
  int of_program_ = 0;
};

template <typename Body>
torchrig_status guarded(const char* function, const Body& body) noexcept {
  try {
    const OwnThreadCount threads;
    body();
    return TORCHRIG_OK;
  } catch (...) {
    return report_exception(function);
  }
}

/// The only base of each handle, so that the tag is at the same place in all. Many languages pass
/// every handle as a plain address, and so cannot check its type.
template <uint64_t kTag>
struct Handle : detail::Immovable {
  bool has_own_tag() const { return tag == kTag; }
  uint64_t tag = kTag;
};

/// An argument's name in messages: "model", or "inputs[2]".
struct ArgumentName {
  ArgumentName(const char* name, int64_t index = -1) : name(name), index(index) {}

  friend std::ostream& operator<<(std::ostream& out, const ArgumentName& own) {
    out << '`' << own.name;
    if (own.index >= 0) out << '[' << own.index << ']';
    return out << '`';
  }

  const char* name;
  int64_t index;
};

template <typename Value>
Value* required(Value* pointer, ArgumentName name) {
  if (pointer == nullptr) fail(name, " is null. Give it as torchrig/c_api.h says.");
  return pointer;
}

template <typename Value>
std::span<Value> required(Value* first, size_t count, ArgumentName name) {
  return {count == 0 ? first : required(first, name), count};
}

template <typename Own>
Own& checked(Own* handle, ArgumentName name) {
  if (!required(handle, name)->has_own_tag())
    fail(name, " is no ", Own::kTypeName, ". Check the order of the arguments.");
  return *handle;
}

/// Where a function puts its result, which is null or zero until the function succeeds.
template <typename Value>
Value& result(Value* place, ArgumentName name) {
  return *required(place, name) = Value{};
}

template <typename Own>
torchrig_status free_handle(const char* function, Own* handle, ArgumentName name) noexcept {
  return guarded(function, [&] {
    if (handle != nullptr) delete &checked(handle, name);
  });
}

/// Whether the flags of a call ask for a record.
bool is_recorded(uint32_t flags);

}  // namespace torchrig::c_api
