#pragma once

#include "torchrig/exported/exported.h"
#include "torchrig/exported/modes.h"
#include "torchrig/exported/program.h"
#include "torchrig/io/pt2_programs.h"

namespace torchrig::detail {

/// The programs of a file or a folder, on one tree of modules and one table of weights. It has no
/// weight's values.
struct ExportedModel {
  /// A parameter, a buffer, or a constant that a program writes to.
  struct Weight {
    Pt2Archive::Payload payload;
    Draft::Role role;
    uint32_t layer;
    /// Whether several programs had a copy of it, which need not have been one tensor in Python.
    bool is_merged = false;
  };

  /// A program, and the modes that it does not have.
  struct Variant {
    Program program;
    std::vector<ModeLimit> limits;
  };

  struct Method {
    std::string name;
    std::vector<Variant> variants;

    /// The first that refuses none of these modes, or null.
    const Variant* find(const std::vector<bool>& is_training) const;
    /// The same, but it throws.
    const Variant& variant_for(const std::vector<bool>& is_training) const;
  };

  /// In a folder, ExportedOptions::program has chosen a file, and not a method.
  ExportedModel(const std::vector<NamedProgram>& programs, bool is_folder,
                const ExportedOptions& options);

  std::shared_ptr<const Layers> layers;
  std::vector<Weight> weights;
  std::vector<Method> methods;
  /// The method that forward() calls.
  std::optional<size_t> main;
};

}  // namespace torchrig::detail
