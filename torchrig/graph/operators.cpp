#include "torchrig/graph/operators.h"

#include <ranges>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

using Dims = OperatorTraits::Dims;
using Memory = OperatorTraits::Memory;

struct OperatorFamily {
  std::string_view names;
  Dims dims = Dims::Unknown;
  Memory memory = Memory::Declared;
  bool reads_strides = false;
  bool does_io = false;
};

// ATen's operators and our own. Those that LibTorch tags as pointwise need an entry only if they
// are composite.
constexpr auto kOperatorTable = std::to_array<OperatorFamily>({
    {"_assert_scalar empty empty_like full full_like new_empty new_full new_ones new_zeros ones "
     "ones_like rand rand_like randn randn_like sym_numel sym_size zeros zeros_like",
     Dims::Blind},
    {"sym_storage_offset sym_stride", Dims::Blind, Memory::Declared, true},
    {"__and__ __or__ __xor__ _to_copy alias clip clone contiguous copy detach elu expand expand_as "
     "divide fill floor_divide multiply negative subtract true_divide gelu hardsigmoid hardswish "
     "hardtanh leaky_relu log_sigmoid masked_fill "
     "mish "
     "native_dropout relu6 repeat rsub selu silu softplus square to where",
     Dims::Pointwise},
    {"alpha_dropout dequantize_per_tensor quantize_per_tensor dropout feature_alpha_dropout "
     "feature_dropout type_as",
     Dims::Pointwise, Memory::InFirst},
    {"flatten reshape reshape_as squeeze unflatten unsqueeze", Dims::Reshape},
    {"view view_as", Dims::Reshape, Memory::Declared, true},
    {"_unsafe_view", Dims::Reshape, Memory::InFirst, true},
    {"mT numpy_T permute swapaxes t transpose", Dims::Permute},
    {"_log_softmax _softmax all amax amin any argmax argmin argsort cat chunk concat concatenate "
     "diff cumprod "
     "cumsum "
     "flip glu linalg_vector_norm log_softmax logsumexp max mean min norm prod repeat_interleave "
     "roll select softmax sort split split_with_sizes std sum tensor_split topk unbind var "
     "var_mean",
     Dims::AlongDim},
    {"unsafe_chunk unsafe_split unsafe_split_with_sizes", Dims::AlongDim, Memory::InFirst},
    {"gather index_select scatter scatter_add select_scatter slice_scatter stack", Dims::AroundDim},
    {"constant_pad_nd layer_norm linear multinomial narrow native_layer_norm one_hot pad "
     "pixel_shuffle pixel_unshuffle rms_norm slice tril triu",
     Dims::Trailing},
    {"_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
     "adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d "
     "avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool2d_with_indices max_pool3d "
     "max_pool3d_with_indices upsample_bicubic2d upsample_bilinear2d upsample_linear1d "
     "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d "
     "_native_batch_norm_legit_no_training batch_norm conv1d conv2d conv3d conv_transpose1d "
     "conv_transpose2d conv_transpose3d convolution group_norm im2col instance_norm "
     "native_group_norm prelu",
     Dims::Batched},
    {"gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell", Dims::Cell},
    {"gru lstm rnn_relu rnn_tanh", Dims::Recurrent},
    {"addmm baddbmm bmm matmul mm", Dims::Product},
    {"einsum", Dims::Einsum, Memory::InFirst},
    {"scaled_dot_product_attention", Dims::Attention},
    {"embedding", Dims::Embedding},
    {"index", Dims::Index},
    {"arange", Dims::Range},
    {"_weight_norm affine_grid_generator bilinear cdist column_stack cosine_similarity cross "
     "cross_entropy_loss diag dstack embedding_bag frobenius_norm grid_sampler hstack inner "
     "linalg_matmul linalg_matrix_norm linalg_norm linalg_vecdot nll_loss_nd nms outer "
     "pairwise_distance roi_align take_along_dim tensordot tile vstack"},
    {"fused_attention fused_batch_norm fused_chain fused_convolution fused_linear fused_max_pool "
     "fused_mean_pool fused_norm joined_linear"},
    {"dequantize_blocks", Dims::Unknown, Memory::InFirst},
    {"_reshape_alias as_strided as_strided_copy as_strided_scatter view_as_complex", Dims::Unknown,
     Memory::Declared, true},
    {"resize resize_as set", Dims::Unknown, Memory::Anywhere, true},
    {"_print from_file save", Dims::Unknown, Memory::Anywhere, true, true},
});

const OperatorFamily* family_of(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const OperatorFamily*> all;
    for (const OperatorFamily& family : kOperatorTable) {
      for (const auto word : std::views::split(family.names, ' '))
        all.emplace(std::string_view(word.begin(), word.end()), &family);
    }
    return all;
  }();
  const auto found = by_name.find(name);
  return found != by_name.end() ? found->second : nullptr;
}

std::string_view aten_name(std::string_view name) {
  if (!name.starts_with("aten::") && !name.starts_with("torchrig::")) return {};
  name.remove_prefix(name.find(':') + 2);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

// An in-place form may lack the tag.
bool is_tagged_pointwise(std::string_view name) {
  return std::ranges::any_of(std::array{"", "Tensor"}, [&](const char* overload) {
    const auto op =
        c10::Dispatcher::singleton().findSchema({"aten::" + std::string(name), overload});
    return op && op->hasTag(at::Tag::pointwise);
  });
}

// The schemas of the norms do not say that they update their statistics.
bool updates_statistics(const Node& node) {
  for (const char* name : {"training", "use_input_stats"}) {
    if (const Operand* flag = node.argument(name)) return !flag->is_zero();
  }
  return node.calls("aten::batch_norm_update_stats") ||
         node.op().schema().name().starts_with("aten::batch_norm_gather_stats");
}

}  // namespace

bool has_word(std::string_view words, std::string_view word) {
  return std::ranges::any_of(std::views::split(words, ' '), [&](const auto& each) {
    return std::string_view(each.begin(), each.end()) == word;
  });
}

bool does_io(std::string_view name) {
  const OperatorFamily* family = family_of(aten_name(name));
  return (family != nullptr && family->does_io) ||
         name.substr(0, name.find(':')).find("c10d") != std::string::npos;
}

OperatorTraits traits_of(const c10::OperatorHandle& op) {
  const std::string& full_name = op.schema().name();
  OperatorTraits traits{.name = aten_name(full_name),
                        .is_random = op.hasTag(at::Tag::nondeterministic_seeded),
                        .does_io = does_io(full_name)};
  if (traits.name.empty() || traits.does_io) return traits;
  // These are assertions that give a token.
  traits.is_known = !traits.name.starts_with("_functional_");
  if (const OperatorFamily* family = family_of(traits.name)) {
    traits.memory = family->memory;
    traits.dims = family->dims;
    traits.reads_strides = family->reads_strides;
    return traits;
  }
  // A composite may return an argument without saying so.
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
    traits.memory = Memory::Declared;
  if (op.hasTag(at::Tag::pointwise) || is_tagged_pointwise(traits.name))
    traits.dims = Dims::Pointwise;
  traits.reads_strides = false;
  return traits;
}

OperatorTraits traits_of(const Node& node) {
  return node.kind == Node::Kind::Operator ? traits_of(node.op()) : OperatorTraits();
}

std::vector<ValueId> written_by(const Node& node) {
  if (node.kind == Node::Kind::WriteState || node.kind == Node::Kind::WriteInput)
    return reads_of(node.operands[0]);
  std::vector<ValueId> written;
  for (size_t i = 0; node.kind == Node::Kind::Operator && i < node.operands.size(); ++i) {
    const c10::Argument& argument = node.op().schema().arguments()[i];
    if ((argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (argument.name().starts_with("running_") && updates_statistics(node)))
      std::ranges::copy(reads_of(node.operands[i]), std::back_inserter(written));
  }
  return written;
}

bool is_pure(const Node& node) {
  const OperatorTraits traits = traits_of(node);
  return node.kind == Node::Kind::Arithmetic ||
         (traits.is_known && !traits.is_random && !node.in_eval && !results_of(node).empty() &&
          written_by(node).empty());
}

void define_own_operators(const char* one_of_them, void (*define)(torch::Library&)) {
  static std::mutex mutex;
  // Never freed, and static so that leak checkers still find it.
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, "torchrig", std::nullopt, __FILE__, __LINE__);
  const std::scoped_lock lock(mutex);
  if (!c10::Dispatcher::singleton().findSchema({one_of_them, ""})) define(library);
}

}  // namespace torchrig::detail
