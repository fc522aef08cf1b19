#include "torchrig/module/stock_layers.h"

#include <torch/nn/modules.h>

#include "torchrig/core/unset.h"
#include "torchrig/module/described_layer.h"

namespace torchrig::detail {
namespace {

namespace nn = torch::nn;

template <typename Layer>
at::Tensor* member_in(nn::Module* module, const std::string& key) {
  auto* layer = dynamic_cast<Layer*>(module);
  if (layer == nullptr) return nullptr;
  if constexpr (requires { layer->weight; }) {
    if (key == "weight") return &layer->weight;
  }
  if constexpr (requires { layer->bias; }) {
    if (key == "bias") return &layer->bias;
  }
  if constexpr (requires { layer->weight_ih; }) {
    if (key == "weight_ih") return &layer->weight_ih;
    if (key == "weight_hh") return &layer->weight_hh;
    if (key == "bias_ih") return &layer->bias_ih;
    if (key == "bias_hh") return &layer->bias_hh;
  }
  if constexpr (requires { layer->in_proj_weight; }) {
    if (key == "in_proj_weight") return &layer->in_proj_weight;
    if (key == "in_proj_bias") return &layer->in_proj_bias;
    if (key == "q_proj_weight") return &layer->q_proj_weight;
    if (key == "k_proj_weight") return &layer->k_proj_weight;
    if (key == "v_proj_weight") return &layer->v_proj_weight;
    if (key == "bias_k") return &layer->bias_k;
    if (key == "bias_v") return &layer->bias_v;
  }
  return nullptr;
}

template <typename... Layers>
at::Tensor* member_in_any(nn::Module* module, const std::string& key) {
  for (const auto find : {&member_in<Layers>...}) {
    if (at::Tensor* member = find(module, key)) return member;
  }
  return nullptr;
}

}  // namespace

at::Tensor* stock_member(const ModuleView& module, const std::string& key) {
  return member_in_any<nn::LinearImpl, nn::EmbeddingImpl, nn::Conv2dImpl, nn::LayerNormImpl,
                       nn::BatchNorm2dImpl, nn::BilinearImpl, nn::EmbeddingBagImpl, nn::Conv1dImpl,
                       nn::Conv3dImpl, nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl,
                       nn::ConvTranspose3dImpl, nn::BatchNorm1dImpl, nn::BatchNorm3dImpl,
                       nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl,
                       nn::GroupNormImpl, nn::PReLUImpl, nn::MultiheadAttentionImpl,
                       nn::RNNCellImpl, nn::LSTMCellImpl, nn::GRUCellImpl>(module.native(), key);
}

bool is_orphan(const ModuleTree& tree, const ModuleTree::Slot& slot) {
  const at::Tensor* member = stock_member(tree.nodes[slot.node].module, slot.key);
  // A member that is computed from other parameters, as in weight normalisation, orphans it too.
  return member != nullptr && member->defined() && !member->is_same(slot.tensor);
}

bool has_sparse_gradient(const ModuleView& module) {
  if (const auto* layer = dynamic_cast<DescribedLayer*>(module.native()))
    return layer->has_sparse_gradient;
  if (const auto* layer = dynamic_cast<nn::EmbeddingImpl*>(module.native())) {
    return layer->options.sparse();
  }
  const auto* bag = dynamic_cast<nn::EmbeddingBagImpl*>(module.native());
  return bag != nullptr && bag->options.sparse();
}

bool is_batch_norm(const ModuleView& module) {
  nn::Module* native = module.native();
  if (native == nullptr) return module.type_name().starts_with("BatchNorm");
  if (const auto* layer = dynamic_cast<DescribedLayer*>(native)) return layer->is_batch_norm;
  return native->as<nn::BatchNorm1d>() != nullptr || native->as<nn::BatchNorm2d>() != nullptr ||
         native->as<nn::BatchNorm3d>() != nullptr;
}

void flatten_rnn_weights(const ModuleTree& tree) {
  if (std::ranges::any_of(tree.slots, &is_unset, &ModuleTree::Slot::tensor)) return;
  for (const auto& node : tree.nodes) {
    nn::Module* native = node.module.native();
    if (auto* lstm = dynamic_cast<nn::LSTMImpl*>(native)) lstm->flatten_parameters();
    if (auto* gru = dynamic_cast<nn::GRUImpl*>(native)) gru->flatten_parameters();
    if (auto* rnn = dynamic_cast<nn::RNNImpl*>(native)) rnn->flatten_parameters();
  }
}

}  // namespace torchrig::detail
