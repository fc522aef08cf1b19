#pragma once

#include <string>

#include "cli/output.h"
#include "torchrig/core/posix.h"

namespace torchrig::cli {

/// Copies one output stream of a rank to one of ours, in whole lines. If ours is a terminal, the
/// rank gets a terminal too, and a carriage return also ends a line, for progress bars.
///
/// A line that stays unfinished, such as a prompt, is shown after a moment. The other ranks' lines
/// then wait a little for its end.
class LineRelay : detail::Immovable {
 public:
  explicit LineRelay(Output& output);

  /// The end for the rank to write to. The caller closes it once the rank has it.
  detail::Descriptor take_writer() { return std::move(writer_); }
  /// Negative once the stream has ended.
  int reader() const { return reader_.get(); }

  /// Reads what has come, and passes on what is due. False if there was nothing to read.
  bool pump();
  /// Whether pump() must be called again even if nothing comes.
  bool holds_text() const { return !pending_.empty(); }
  bool has_open_line() const { return output_.open_line == this; }
  /// Passes on all the rest, with a line break at its end.
  void finish();

 private:
  void open_terminal();
  bool read();
  void emit(size_t count);

  Output& output_;
  bool is_terminal_ = false;
  detail::Descriptor reader_;
  detail::Descriptor writer_;
  std::string pending_;
  /// How much of `pending_` is whole lines.
  size_t whole_ = 0;
  Clock::time_point last_read_;
};

}  // namespace torchrig::cli
