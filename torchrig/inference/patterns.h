#pragma once

#include "torchrig/cpu/kernels/layer_kernels.h"
#include "torchrig/inference/rewriter.h"

// What single nodes mean to the passes that fuse.
namespace torchrig::detail {

/// The value of a constant that is a real number, or a tensor that wraps one.
std::optional<double> constant_number(const Operand& operand);

/// The function that a node applies to its first operand, a float32 tensor, and nothing else.
std::optional<Activation> activation_of(const Node& node, const Rewriter& graph);

/// The function that it applies to its first two, if both are such tensors.
std::optional<ElementFunction> arithmetic_of(const Node& node, const Rewriter& graph);

/// Of a node's first two operands, the one that is not the result of `known`.
const Operand& other_operand(const Node& node, const Node& known);

/// Sets arguments of `fused` to those of the same names in `node`.
void copy_arguments(Node& fused, const Node& node, std::initializer_list<std::string_view> names);

/// A constant list of ints with one for each of `dims` dimensions, where it may have one for all.
std::optional<Operand> for_each_dimension(const Operand& list, size_t dims);

Operand list_operand(std::vector<Operand> items, c10::TypePtr item_type);

}  // namespace torchrig::detail
