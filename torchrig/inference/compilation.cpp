#include "torchrig/inference/compilation.h"

#include <ATen/autocast_mode.h>

#include "torchrig/cpu/activation_memory.h"
#include "torchrig/cpu/products.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/graph/effects.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/operators.h"
#include "torchrig/graph/passes.h"
#include "torchrig/inference/fusion.h"
#include "torchrig/inference/simplification.h"

namespace torchrig::detail {
namespace {

template <typename Predicate>
bool has_node(const Graph& graph, const Predicate& predicate) {
  return std::ranges::any_of(graphs_in(graph), [&](const Graph* each) {
    return std::ranges::any_of(each->nodes, predicate);
  });
}

// Between the steps of vmap and jvp, tensors are wrappers that a fused operator cannot take.
bool has_transform(const Graph& graph) {
  return has_node(graph, [](const Node& node) { return node.kind == Node::Kind::Transform; });
}

// Some operators refuse other strides. Random numbers fill a tensor in the order of its memory.
bool needs_its_strides(const Node& node) {
  if (has_word("_pdist_forward native_group_norm", traits_of(node).name)) return true;
  for (const char* rate : {"dropout_p", "dropout", "train"}) {
    if (const Operand* given = node.argument(rate); given != nullptr && given->is_zero())
      return false;
  }
  return traits_of(node).is_random;
}

}  // namespace

bool may_use_fused_operators() {
  return present_kernels() != nullptr && !at::autocast::is_autocast_enabled(at::kCPU) &&
         !wants_stock_kernels() && wants_full_precision();
}

void compile_for_inference(Graph& graph, const Values& values, const std::vector<bool>& is_training,
                           const std::vector<std::string>& disabled_passes) {
  const auto runs = [&](const char* pass) {
    return std::ranges::count(disabled_passes, pass) == 0;
  };
  fix_modes(graph, is_training);
  if (!has_transform(graph)) {
    if (runs("remove_training")) remove_training(graph, values);
    if (runs("make_out_of_place")) make_out_of_place(graph, values);
    if (runs("remove_identities")) remove_identities(graph, values);
    if (runs("relax_views")) relax_views(graph, values);
    if (runs("eliminate_dead_code")) eliminate_dead_code(graph);
    const bool keeps_strides =
        depends_on_strides(graph, values) || has_node(graph, needs_its_strides);
    if (runs("fuse_layers")) fuse_layers(graph, values, keeps_strides);
    if (runs("join_linear_layers")) join_linear_layers(graph, values);
    if (runs("fuse_reductions") && !keeps_strides) fuse_reductions(graph, values);
    if (runs("fuse_chains") && !keeps_strides) fuse_chains(graph, values);
  }
  mark_last_uses(graph);
  verify(graph, values);
}

void compile_for_training(Graph& graph, const Values& values,
                          const std::vector<std::string>& disabled_passes) {
  if (!has_transform(graph) && std::ranges::count(disabled_passes, "fuse_chains") == 0)
    fuse_trained_chains(graph, values);
}

}  // namespace torchrig::detail
