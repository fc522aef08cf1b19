#pragma once

#include "torchrig/server/backends/backend.h"
#include "torchrig/server/models/description.h"

namespace torchrig::detail {

/// Gives the model its methods, from what its file and its description say. `facts` is empty for
/// native code. Throws Error where the two do not agree.
void bind_methods(ServedModel& model, ProgramFile::Kind kind, std::vector<MethodFacts> facts,
                  const Description& description);

}  // namespace torchrig::detail
