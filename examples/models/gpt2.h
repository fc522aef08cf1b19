#pragma once

#include <numbers>

#include <torch/nn.h>
#include <torchrig/torchrig.h>

// GPT-2 as plain LibTorch modules, with the names that its published files use. The sizes are
// those of distilbert/distilgpt2.
struct Gpt2Config {
  int64_t vocabulary = 50257;
  int64_t positions = 1024;
  int64_t width = 768;
  int64_t heads = 12;
  int64_t layers = 6;
  double dropout = 0.1;
  /// Whether each block's activations are made again in backward, and not kept.
  bool recompute = false;
};

/// A linear layer whose weight is [in, out], as in GPT-2's files.
struct Gpt2LinearImpl : torch::nn::Module {
  Gpt2LinearImpl(int64_t in, int64_t out)
      : weight(register_parameter("weight", torch::empty({in, out}))),
        bias(register_parameter("bias", torch::zeros(out))) {
    torch::nn::init::normal_(weight, 0, 0.02);
  }

  virtual torch::Tensor forward(const torch::Tensor& x) {
    return torch::addmm(bias, x.flatten(0, 1), weight).unflatten(0, {x.size(0), x.size(1)});
  }

  torch::Tensor weight;
  torch::Tensor bias;
};
TORCH_MODULE(Gpt2Linear);

/// Training takes the fused GELU, which is faster and keeps less. Else it is term by term as
/// transformers has it, since the logits show the difference in rounding.
inline torch::Tensor gpt2_gelu(torch::Tensor x) {
  if (x.requires_grad()) return torch::gelu(x, "tanh");
  return 0.5 * x * (1 + torch::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x.pow(3))));
}

struct Gpt2AttentionImpl : torch::nn::Module {
  explicit Gpt2AttentionImpl(const Gpt2Config& sizes)
      : config(sizes),
        c_attn(register_module("c_attn", Gpt2Linear(config.width, 3 * config.width))),
        c_proj(register_module("c_proj", Gpt2Linear(config.width, config.width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const auto qkv =
        c_attn(x).unflatten(2, {3, config.heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], {}, is_training() ? config.dropout : 0, /*is_causal=*/true);
    return c_proj(mixed.transpose(1, 2).flatten(2));
  }

  Gpt2Config config;
  Gpt2Linear c_attn;
  Gpt2Linear c_proj;
};
TORCH_MODULE(Gpt2Attention);

struct Gpt2BlockImpl : torch::nn::Module {
  explicit Gpt2BlockImpl(const Gpt2Config& config)
      : ln_1(register_module("ln_1", torch::nn::LayerNorm(std::vector{config.width}))),
        attn(register_module("attn", Gpt2Attention(config))),
        ln_2(register_module("ln_2", torch::nn::LayerNorm(std::vector{config.width}))),
        drop(register_module("drop", torch::nn::Dropout(config.dropout))) {
    mlp->push_back("c_fc", Gpt2Linear(config.width, 4 * config.width));
    mlp->push_back("act", torch::nn::Functional(gpt2_gelu));
    mlp->push_back("c_proj", Gpt2Linear(4 * config.width, config.width));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = x + drop(attn(ln_1(x)));
    return x + drop(mlp->forward(ln_2(x)));
  }

  torch::nn::LayerNorm ln_1;
  Gpt2Attention attn;
  torch::nn::LayerNorm ln_2;
  torch::nn::Sequential mlp = register_module("mlp", torch::nn::Sequential());
  torch::nn::Dropout drop;
};
TORCH_MODULE(Gpt2Block);

struct Gpt2BodyImpl : torch::nn::Module {
  explicit Gpt2BodyImpl(const Gpt2Config& config)
      : wte(register_module("wte", torch::nn::Embedding(config.vocabulary, config.width))),
        wpe(register_module("wpe", torch::nn::Embedding(config.positions, config.width))),
        drop(register_module("drop", torch::nn::Dropout(config.dropout))),
        h(register_module("h", torch::nn::Sequential())),
        ln_f(register_module("ln_f", torch::nn::LayerNorm(std::vector{config.width}))),
        recompute(config.recompute) {
    for (int64_t i = 0; i < config.layers; ++i) h->push_back(Gpt2Block(config));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    torch::Tensor x = drop(wte(tokens) + wpe(torch::arange(tokens.size(1), tokens.options())));
    for (size_t i = 0; i < h->size(); ++i) {
      auto& block = h->at<Gpt2BlockImpl>(i);
      x = recompute ? torchrig::recompute(block, x) : block.forward(x);
    }
    return ln_f(x);
  }

  torch::nn::Embedding wte;
  torch::nn::Embedding wpe;
  torch::nn::Dropout drop;
  torch::nn::Sequential h;
  torch::nn::LayerNorm ln_f;
  bool recompute;
};
TORCH_MODULE(Gpt2Body);

/// From tokens [batch, length] to logits [batch, length, vocabulary].
struct Gpt2Impl : torch::nn::Module {
  explicit Gpt2Impl(const Gpt2Config& config = {})
      : transformer(register_module("transformer", Gpt2Body(config))),
        lm_head(register_module(
            "lm_head",
            torch::nn::Linear(
                torch::nn::LinearOptions(config.width, config.vocabulary).bias(false)))) {
    torchrig::tie(*this, "lm_head.weight", "transformer.wte.weight");
  }

  /// With `targets` it gives their mean loss, for which the logits are never whole.
  torch::Tensor forward(const torch::Tensor& tokens, const torch::Tensor& targets = {}) {
    if (!targets.defined()) return lm_head(transformer(tokens));
    return torchrig::linear_cross_entropy(transformer(tokens), lm_head->weight, targets);
  }

  /// The published files also hold causal masks.
  static torchrig::LoadOptions load_options() {
    return {.skip = {"*.attn.bias", "*.attn.masked_bias"}};
  }

  Gpt2Body transformer;
  torch::nn::Linear lm_head;
};
TORCH_MODULE(Gpt2);
