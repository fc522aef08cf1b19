#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/variants/base.h"
#include "torchrig/variants/source.h"

namespace torchrig::detail {

/// Which of a variant's tensors change which of its base's.
struct VariantMatch {
  /// It has a value, or else a low-rank update. Tensors are named by their places in the source.
  struct Change {
    /// Under the name that the variant gave, which need not be the first of its tie.
    size_t slot = 0;
    ChangeScope scope = ChangeScope::All;
    std::optional<size_t> value = {};
    /// peft's lora_A, lora_B, lora_magnitude_vector, and the bias of lora_B.
    std::optional<size_t> down = {};
    std::optional<size_t> up = {};
    std::optional<size_t> magnitudes = {};
    std::optional<size_t> bias = {};
    double scale = 1;
    bool is_transposed = false;
    /// Whether peft trains the value. It also saves tables that it leaves frozen.
    bool is_trained = false;
  };

  /// What one method of an exported base does with the variant.
  struct Method {
    std::string name;
    /// Empty if its rows can be in one batch with those of other variants.
    std::string why_alone = {};
    /// The last size of each output that a head with another number of labels makes.
    std::map<std::string, int64_t> widths = {};
  };

  /// The slots whose values it replaces, each as the first of its tie.
  std::vector<size_t> replaced(const VariantBase& base) const;

  /// What the base's names have before the variant's.
  std::string prefix;
  std::vector<Change> changes = {};
  std::vector<Method> methods = {};
};

/// Reads no values. Throws Error, with the tensor's name, unless each has a place that it fits.
/// With no `prefix`, it finds the one that gives all of them a place.
VariantMatch match_variant(const VariantSource& source, const VariantBase& base,
                           const std::optional<std::string>& prefix);

/// Throws Error, which ends with `cure`, unless the digest is one of the base's.
void require_digest(uint64_t digest, const std::array<uint64_t, 2>& of_base,
                    const std::filesystem::path& path, const char* cure);

}  // namespace torchrig::detail
