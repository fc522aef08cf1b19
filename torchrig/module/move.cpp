#include "torchrig/module/move.h"

#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/unset.h"
#include "torchrig/core/warnings.h"
#include "torchrig/module/overlap.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/module/tree.h"

namespace torchrig {
namespace {

using Conversion = std::function<at::Tensor(const at::Tensor&)>;

// Converts tensors that overlap as one block, and gives each its place in the result.
void convert_overlapping(at::TensorList tensors, const std::vector<size_t>& set,
                         const Conversion& convert, std::vector<at::Tensor>& results) {
  const at::Tensor first = tensors[set.front()].detach();
  const auto offset_of = [&](const at::Tensor& tensor) {
    return static_cast<int64_t>(detail::address_of(tensor).byte - detail::address_of(first).byte) /
           first.element_size();
  };
  int64_t length = 0;
  for (const size_t i : set) {
    const at::Tensor& t = tensors[i];
    length = std::max(length, offset_of(t) + detail::element_span(t.sizes(), t.strides()));
  }
  const at::Tensor block = first.is_meta() || detail::is_unset(first)
                               ? first.as_strided({length}, {1})
                               : at::from_blob(first.data_ptr(), {length}, first.options());
  const at::Tensor moved = convert(block);
  for (const size_t i : set) {
    const at::Tensor& t = tensors[i];
    results[i] =
        moved.is_same(block) ? t.detach() : moved.as_strided(t.sizes(), t.strides(), offset_of(t));
  }
}

void move_module(const ModuleView& module, const Conversion& convert,
                 const std::function<void()>& after_move) {
  const detail::ModuleTree tree(module);
  std::vector<at::Tensor> tensors;
  for (const auto* slot : tree.handles()) {
    detail::require_changeable(slot->tensor, slot->name);
    detail::require_unsharded(slot->tensor, slot->name,
                              "Convert the module before fully_shard(), which moves it itself.");
    tensors.push_back(slot->tensor);
    if (slot->tensor.is_leaf() && slot->tensor.grad().defined()) {
      detail::call_before_gradient(slot->tensor);
      tensors.push_back(slot->tensor.grad());
    }
  }
  std::vector<at::Tensor> before;
  before.reserve(tensors.size());
  try {
    {
      const c10::InferenceMode trainable_results(false);
      const at::NoGradGuard no_grad;
      std::vector<at::Tensor> after(tensors.size());
      for (const auto& set : detail::overlap_sets(tensors)) {
        if (set.size() == 1) {
          after[set[0]] = convert(tensors[set[0]].detach());
        } else {
          convert_overlapping(tensors, set, convert, after);
        }
      }
      for (size_t i = 0; i < tensors.size(); ++i) {
        before.push_back(tensors[i].detach());
        detail::replace_data(tensors[i], after[i]);
      }
      detail::flatten_rnn_weights(tree);
    }
    if (after_move) after_move();
  } catch (...) {
    for (size_t i = 0; i < before.size(); ++i) detail::replace_data(tensors[i], before[i]);
    throw;
  }
}

size_t count_distinct(const detail::ModuleTree& tree) {
  size_t count = 0;
  for (size_t i = 0; i < tree.slots.size(); ++i) {
    if (tree.slots[i].is_parameter && tree.slots[i].first == i) ++count;
  }
  return count;
}

}  // namespace

void move_to(const ModuleView& module, at::Device device, const std::function<void()>& after_move) {
  const auto convert = [&](const at::Tensor& tensor) {
    try {
      return tensor.to(device);
    } catch (const c10::Error& error) {
      detail::fail("Cannot move the module from ", tensor.device(), " to ", device,
                   ", so it stays where it was: ", detail::reason(error));
    }
  };
  move_module(module, convert, after_move);
}

void move_to(const ModuleView& module, at::ScalarType dtype,
             const std::function<void()>& after_move) {
  if (!at::isFloatingType(dtype) && !at::isComplexType(dtype)) {
    detail::fail("Cannot move a module to ", detail::dtype_name(dtype),
                 ". Choose a floating-point or complex dtype.");
  }
  const auto convert = [&](const at::Tensor& tensor) {
    const bool follows =
        tensor.is_floating_point() || (tensor.is_complex() && at::isComplexType(dtype));
    return follows ? tensor.to(dtype) : tensor;
  };
  move_module(module, convert, after_move);
}

detail::ParameterCensus::ParameterCensus(const ModuleView& module)
    : distinct_(count_distinct(ModuleTree(module))), ties_(find_ties(module)) {}

void detail::ParameterCensus::warn_if_changed(const ModuleView& module) const {
  const ModuleTree tree(module);
  const size_t distinct = count_distinct(tree);
  if (distinct == distinct_) return;
  std::unordered_map<std::string, size_t> first;
  for (const auto& slot : tree.slots) first.emplace(slot.name, slot.first + 1);
  std::vector<std::string> apart;
  for (const auto& names : ties_) {
    for (const std::string& name : names) {
      if (first[name] != first[names[0]]) apart.push_back(quote(name) + " from " + quote(names[0]));
    }
  }
  std::string message = concat("The module had ", distinct_,
                               " distinct parameters before the move, and has ", distinct, " now.");
  if (!apart.empty()) {
    message += " These came apart: " + comma_list(apart, 20) +
               ". Use move_to(), or call retie() in the hook that runs after the move.";
  }
  rank_zero_warn(message);
}

}  // namespace torchrig
