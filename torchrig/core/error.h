#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)

namespace torchrig {

/// What torchrig throws. The message names the cause and, where there is one, the cure. Messages
/// are for people, and change: code tests kind().
class Error : public std::runtime_error {
 public:
  enum class Kind : uint8_t {
    Usage,          ///< A call, an option or a model is not as it must be.
    File,           ///< A file is damaged, of another format, or does not fit the program.
    NewerFormat,    ///< A later torchrig wrote the file.
    System,         ///< The system refused, as for a missing file or a full disk.
    Capacity,       ///< A pool has no room.
    Communication,  ///< Another rank has died, is late, or is in another call.
    Drift,          ///< Ranks that should keep equal weights would not.
    Unset,          ///< A weight from SkipInit was used before it had values.
  };

  using std::runtime_error::runtime_error;
  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_ = Kind::Usage;
};

}  // namespace torchrig

#pragma GCC visibility pop
