#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torchrig/variants/base.h"
#include "torchrig/variants/source.h"

// The names of a variant's tensors, as peft saves them.
namespace torchrig::detail {

constexpr std::string_view kPeftPrefix = "base_model.model.";

/// What one tensor of a variant is.
struct VariantName {
  enum class Part : uint8_t { Value, Down, Up, Magnitudes, Bias, Unused };

  VariantName(std::string_view saved, bool is_of_adapter);

  /// The module that has the tensor, or the update.
  std::string layer() const;

  Part part = Part::Value;
  bool is_of_embedding = false;
  /// The name of the base's tensor that it changes, with no prefix.
  std::string target;
};

/// The one prefix with which the base has a tensor for each name. Throws Error if there is none, or
/// several.
std::string find_prefix(const VariantSource& source, const std::vector<VariantName>& names,
                        const VariantBase& base, const std::optional<std::string>& given);

}  // namespace torchrig::detail
