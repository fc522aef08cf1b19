#pragma once

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// While any lives, SIGTERM only sets a flag, which is one for the process. They may end in any
/// order. A signal that none has acted on waits for the next.
class SigtermFlag : Immovable {
 public:
  SigtermFlag();
  ~SigtermFlag();

  static bool arrived();
  static void note_saved();
};

}  // namespace torchrig::detail
