#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "torchrig/io/file.h"
#include "torchrig/io/tensor_file.h"
#include "torchrig/variants/lora_config.h"

namespace torchrig::detail {

/// The files that a variant's folder may have its tensors in, with an adapter's first.
inline constexpr std::array kVariantFiles{"adapter_model.safetensors", "adapter_model.bin",
                                          "model.safetensors"};

/// What differs between a variant and its base, by the names that it was saved with.
struct VariantSource {
  struct Tensor {
    std::string name = {};
    at::ScalarType dtype = at::kFloat;
    std::vector<int64_t> sizes = {};
    /// On the CPU.
    std::function<at::Tensor()> read;
  };

  /// A file of tensors, or a folder with one of kVariantFiles. peft's file needs its config.
  static VariantSource read(const std::filesystem::path& path);
  /// It copies them.
  static VariantSource of(const NamedTensors& tensors, std::optional<LoraConfig> lora);

  /// Starts each error.
  std::filesystem::path path;
  std::optional<LoraConfig> lora = {};
  std::vector<Tensor> tensors = {};
  /// See Note [Digests].
  std::optional<uint64_t> base_digest = {};
  /// Null unless all tensors are read from this.
  std::shared_ptr<const InputFile> file = {};
};

}  // namespace torchrig::detail
