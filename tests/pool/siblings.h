#pragma once

#include <fstream>

#include "tests/pool/served.h"

/// Models with one `backbone` have equal weights, but for their heads.
struct SiblingImpl : nn::Module {
  explicit SiblingImpl(uint64_t backbone, uint64_t own = 0, int64_t labels = 3) {
    torch::manual_seed(backbone);
    embed = register_module("embed", nn::Embedding(20, 19));
    hidden = register_module("hidden", nn::Linear(19, 67));
    norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{67}));
    torch::manual_seed(1000 + own);
    head = register_module("head", nn::Linear(67, labels));
    Module::to(here::device());
  }

  Tensor forward(const Tensor& tokens) { return head(norm(hidden(embed(tokens)).tanh())); }

  /// In the arena.
  static constexpr int64_t kBackboneBytes = 1536 + 5120 + (3 * 512);
  static constexpr int64_t kHeadBytes = 1024 + 512;

  nn::Embedding embed = nullptr;
  nn::Linear hidden = nullptr;
  nn::LayerNorm norm = nullptr;
  nn::Linear head = nullptr;
};
TORCH_MODULE(Sibling);
using SiblingHandle = rig::ModelHandle<SiblingImpl>;

inline Tensor sibling_tokens(int64_t rows = 2) {
  return (torch::arange(rows * 5) * 7 % 20).view({rows, 5}).to(here::device());
}

inline Tensor answer_of(Sibling model, int64_t rows = 2) {
  return model(sibling_tokens(rows)).detach();
}

/// With no path, its weights are kept in host memory.
inline SiblingHandle add_sibling(rig::ModelPool& pool, const Sibling& model,
                                 const std::filesystem::path& path) {
  if (path.extension() == ".pack") rig::write_pack(model, path);
  if (path.extension() != ".pack" && !path.empty()) rig::save(model, path);
  return pool.add(model, path, {.concurrent = true});
}

/// A LoRA adapter for `embed` and `hidden`, with peft's names.
struct SiblingAdapter {
  explicit SiblingAdapter(uint64_t seed, int64_t r = 3) : rank(r) {
    torch::manual_seed(2000 + seed);
    tensors = {{"embed.lora_embedding_A", torch::randn({r, 20})},
               {"embed.lora_embedding_B", torch::randn({19, r}) / 4},
               {"hidden.lora_A.weight", torch::randn({r, 19}) / 4},
               {"hidden.lora_B.weight", torch::randn({67, r}) / 4}};
  }

  std::filesystem::path save(const std::filesystem::path& folder) const {
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "adapter_config.json")
        << R"({"peft_type": "LORA", "lora_alpha": 2, "r": )" << rank << '}';
    rig::save_tensors(tensors, folder / "adapter_model.safetensors");
    return folder;
  }

  Sibling merged_into(Sibling model) const {
    const torch::NoGradGuard no_grad;
    const auto update = [&](const char* up, const char* down) {
      return (tensors[up].mm(tensors[down]) * 2 / rank).to(here::device());
    };
    model->embed->weight += update("embed.lora_embedding_B", "embed.lora_embedding_A").t();
    model->hidden->weight += update("hidden.lora_B.weight", "hidden.lora_A.weight");
    return model;
  }

  int64_t rank;
  rig::NamedTensors tensors;
};
