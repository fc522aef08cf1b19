#pragma once

#include "torchrig/io/pt2_archive.h"

namespace torchrig::detail {

/// What torchrig.export() adds to a .pt2. docs/exporter.md has the format.
struct ExportManifest {
  /// One trace of a method.
  struct Trace {
    std::string method;
    /// Empty for the archive's own graph.
    std::string record;
    /// The modules whose flag it read, unless train() leaves that as it is, each with that flag.
    std::map<std::string, bool> modes;
    /// Those among them whose flag another module's code read.
    std::vector<std::string> read_from_outside;
  };

  /// Empty for a plain file.
  static std::optional<ExportManifest> read(const Pt2Archive& archive);

  /// The main method's come first.
  std::vector<Trace> traces;
  /// The modules that start in eval mode.
  std::vector<std::string> in_eval;
};

}  // namespace torchrig::detail
