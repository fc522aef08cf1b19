#pragma once

#include <deque>

#include "torchrig/core/scope.h"
#include "torchrig/data/loader_core.h"

namespace torchrig::detail {

/// How far a stream has got. Its shuffle buffer holds the user's samples, which cannot be saved,
/// so they are read again, from a state that the reader had before the oldest of them.
struct StreamPlace {
  /// Samples that have left the buffer, and that have entered it.
  int64_t given = 0;
  int64_t read = 0;
  /// The reader's state when it had given `from` samples. Null for a reader that was just opened.
  std::shared_ptr<const c10::IValue> state = nullptr;
  int64_t from = 0;
  /// A later state, if there is one. Reading again must lead to it.
  std::shared_ptr<const c10::IValue> later_state = nullptr;
  int64_t later_from = 0;
};

/// A reader's samples, through a buffer from which each is drawn at random.
class ShuffledStream : Immovable {
 public:
  using Sample = std::shared_ptr<void>;

  /// Opens the reader, and brings it to `place` if it can be brought there.
  ShuffledStream(const StreamSource& source, const StreamShard& shard, const StreamPlace& place);

  /// Null at the end.
  Sample take();
  StreamPlace place();

 private:
  struct Waiting {
    int64_t index;
    Sample sample = nullptr;
  };
  // A reader's state, and how many samples between it and the next are still in the buffer.
  struct Mark {
    std::shared_ptr<const c10::IValue> state;
    int64_t from;
    int64_t waiting = 0;
  };

  Sample read(int64_t index) const;
  Waiting draw();
  void replay(const StreamPlace& place);

  size_t capacity_;
  uint64_t seed_;
  StreamSource::Reader reader_;
  std::vector<Waiting> buffer_;
  std::deque<Mark> marks_;
  int64_t given_ = 0;
  int64_t read_ = 0;
  bool ended_ = false;
};

}  // namespace torchrig::detail
