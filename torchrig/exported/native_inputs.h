#pragma once

#include "torchrig/exported/signature.h"
#include "torchrig/io/pt2_archive.h"

namespace torchrig::detail {

/// What an AOTInductor package's code takes. It checks none of that unless a variable of the
/// environment is set, but the source of those checks is in the package.
struct NativeInputs {
  /// Throws unless the package was compiled for a device and a processor that are here.
  explicit NativeInputs(const Pt2Archive& archive);

  c10::DeviceType device = c10::kCPU;
  /// How many values it takes. Numbers that are compiled in are not among them.
  size_t count = 0;
  /// The tensors among them, without names.
  DeclaredValues tensors;
};

}  // namespace torchrig::detail
