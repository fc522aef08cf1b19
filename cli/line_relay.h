#pragma once

#include <functional>
#include <string>

#include "torchrig/core/posix.h"

namespace torchrig::cli {

/// Copies one output stream of a rank to one of ours, in whole lines. If ours is a terminal, the
/// rank gets a terminal too, and a carriage return also ends a line, for progress bars.
class LineRelay {
 public:
  /// While our reader is not reading, `keep_waiting` is called a few times a second.
  LineRelay(int destination, std::function<bool()> keep_waiting);

  /// The end for the rank to write to. The caller closes it once the rank has it.
  detail::Descriptor take_writer() { return std::move(writer_); }
  /// Negative once the stream has ended.
  int reader() const { return reader_.get(); }

  /// Passes on what has come. False if there was nothing to read.
  bool pump();
  /// Passes on all the rest, with a line break at its end.
  void finish();

 private:
  void open_terminal();
  void emit(size_t count);

  int destination_;
  std::function<bool()> keep_waiting_;
  bool is_terminal_ = false;
  detail::Descriptor reader_;
  detail::Descriptor writer_;
  std::string pending_;
};

}  // namespace torchrig::cli
