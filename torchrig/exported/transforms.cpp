#include "torchrig/exported/transforms.h"

#include <mutex>

#include <ATen/ATen.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "torchrig/core/text.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

namespace functorch = at::functorch;

struct VmapLevel : Immovable {
  VmapLevel(int64_t size, const std::string& randomness) {
    using enum functorch::RandomnessType;
    functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, c10::SymInt(size),
                                       randomness == "same"        ? Same
                                       : randomness == "different" ? Different
                                                                   : Error);
  }
  ~VmapLevel() { functorch::popDynamicLayerAndDeleteMetadata(); }
};

// Inference mode would turn forward gradients off.
struct JvpLevel : Immovable {
  JvpLevel() {
    functorch::initAndPushDynamicLayer(functorch::TransformType::Jvp, {}, {}, {}, true);
  }
  ~JvpLevel() { functorch::popDynamicLayerAndDeleteMetadata(); }

  bool had_gradients = at::GradMode::is_enabled();
  std::unique_ptr<c10::InferenceMode> with_tangents =
      c10::InferenceMode::is_enabled() ? std::make_unique<c10::InferenceMode>(false) : nullptr;
  c10::AutoGradMode as_before{had_gradients};
};

// LibTorch has one level of dual numbers for the whole process, so threads take turns.
struct DualLevel : Immovable {
  ~DualLevel() { torch::autograd::ForwardADLevel::release_idx(index); }

  static inline std::recursive_mutex mutex;
  std::scoped_lock<std::recursive_mutex> turn{mutex};
  uint64_t index = torch::autograd::ForwardADLevel::get_next_idx();
};

at::Tensor without_batch_dim(const at::Tensor& tensor, int64_t level, int64_t size, int64_t place) {
  const auto* batched = functorch::maybeGetBatchedImpl(tensor);
  if (batched != nullptr && batched->level() == level)
    return batched->value().movedim(batched->bdim(), place);
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), size);
  return tensor.expand(sizes).movedim(0, place);
}

at::Tensor outside_inference(const at::Tensor& tensor) {
  return tensor.is_inference() ? tensor.clone() : tensor;
}

}  // namespace

bool Transforms::has(std::string_view name) {
  return has_word(
      "_add_batch_dim _enter_dual_level _exit_dual_level _jvp_decrement_nesting "
      "_jvp_increment_nesting _make_dual _remove_batch_dim _unpack_dual _unwrap_for_grad "
      "_vmap_decrement_nesting _vmap_increment_nesting lazy_load_decompositions",
      name);
}

void Transforms::call(std::vector<c10::IValue>& stack) {
  const std::vector<c10::IValue> given = std::exchange(stack, {});
  const std::string& name = given[0].toStringRef();
  const auto tensor = [&](size_t i) { return given.at(i).toTensor(); };
  const auto number = [&](size_t i) { return given.at(i).toInt(); };
  if (name == "_vmap_increment_nesting") {
    levels_.push_back(std::make_shared<VmapLevel>(number(1), given.at(2).toStringRef()));
  } else if (name == "_jvp_increment_nesting") {
    levels_.push_back(std::make_shared<JvpLevel>());
  } else if (name == "_enter_dual_level") {
    levels_.push_back(std::make_shared<DualLevel>());
  } else if (name == "_exit_dual_level" || name.ends_with("_decrement_nesting")) {
    if (levels_.empty()) fail("The exported program leaves a vmap or jvp that it is not in.");
    levels_.pop_back();
  } else if (name == "_add_batch_dim") {
    stack = {functorch::addBatchDim(tensor(1), at::maybe_wrap_dim(number(2), tensor(1).dim()),
                                    number(3))};
  } else if (name == "_remove_batch_dim") {
    stack = {without_batch_dim(tensor(1), number(2), number(3), number(4))};
  } else if (name == "_make_dual") {
    stack = {at::_make_dual(outside_inference(tensor(1)), outside_inference(tensor(2)), 0)};
  } else if (name == "_unpack_dual") {
    const auto [primal, tangent] = at::_unpack_dual(tensor(1), 0);
    stack = {primal, tangent};
  } else if (name == "_unwrap_for_grad") {
    const auto* wrapper = functorch::maybeGetTensorWrapper(tensor(1));
    stack = {wrapper != nullptr && wrapper->level() == number(2) ? wrapper->value() : tensor(1)};
  }
}

}  // namespace torchrig::detail
