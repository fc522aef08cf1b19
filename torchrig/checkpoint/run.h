#pragma once

#include "torchrig/checkpoint/tracked_value.h"

namespace torchrig::detail {

/// What a program has given to its Checkpoints: parts and tracked values, by name.
class Run {
 public:
  /// These are named by their kinds: "model", "model2", "optimizer".
  explicit Run(std::vector<CheckpointPart> parts);

  void add(const std::string& name, CheckpointPart part);
  void track(const std::string& name, CheckpointPart access, bool is_plain);
  /// Only the first call counts. A program is at the same point at each run's first resume(),
  /// whatever it did since track().
  void note_start_of_values();

  const Parts& parts() const { return parts_; }
  const std::map<std::string, TrackedValue>& values() const { return values_; }

  /// Throws if a part can now be neither saved nor restored.
  void require_ready() const;

 private:
  Parts parts_;
  std::map<std::string, TrackedValue> values_;
  bool has_noted_start_ = false;
};

}  // namespace torchrig::detail
