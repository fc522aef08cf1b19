#include "torchrig/sharding/sharded_model.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/storage.h"
#include "torchrig/sharding/transfer_scheduler.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {
namespace {

// The Ownership record of a weight's storage, or of a twin's.
struct GatheredStorage {
  std::weak_ptr<ShardedModel> model;
  size_t index;
  Form form;
};

// The engine casts a gradient to the dtype of the input.
struct CastOfWeight : torch::autograd::Function<CastOfWeight> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight,
                            const at::Tensor* twin) {
    at::Tensor result =
        twin->as_strided(weight.sizes(), weight.strides(), weight.storage_offset()).variable_data();
    if (!result.is_inference() && !weight.is_inference()) {
      result.unsafeGetTensorImpl()->set_version_counter(
          weight.unsafeGetTensorImpl()->version_counter());
    }
    return result;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0], {}};
  }
};

}  // namespace

at::ScalarType ShardedWeight::dtype_in(Form form) const {
  if (form == Form::kStored || !has_narrow_forms()) return blank.scalar_type();
  return form == Form::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

std::string absence_of_twin(const ShardedWeight& weight) {
  return concat("Autocast's copy of ", quote(weight.share->name()),
                " is there only within a call through the wrapper of fully_shard().");
}

ShardedModel::Use ShardedModel::find(const at::Tensor& tensor) {
  const auto found = Ownership::find<GatheredStorage>(tensor);
  return found ? Use{found->model.lock(), found->index, found->form} : Use();
}

void ShardedModel::enter(const at::Tensor& tensor, size_t index, Form form) {
  owned_.emplace_back(tensor.storage(), GatheredStorage{weak_from_this(), index, form});
}

ShardedModel::~ShardedModel() {
  scheduler().remove(*this);
}

void ShardedModel::attach() {
  scheduler().add(*this);
  for (size_t i = 0; i < weights.size(); ++i) {
    enter(weights[i].blank, i, Form::kStored);
    if (!weights[i].blank.is_floating_point()) continue;
    for (const at::Tensor& handle : weights[i].handles) {
      after_gradient(handle, weak_from_this(), [this, i](const at::Tensor& leaf) {
        scheduler().take_gradient(*this, i, leaf);
      });
    }
  }
  check_weights();
}

void ShardedModel::check_weights() {
  for (const ShardedWeight& weight : weights) {
    if (weight.share->is_gathered() ||
        std::ranges::all_of(weight.handles, std::bind_front(&on_one_storage, weight.blank)))
      continue;
    fail(quote(weight.share->name()),
         " was given other memory after fully_shard(), as by to(), set_data() or torch::load(). Do "
         "that before, or within model.gather() with the same shape and dtype.");
  }
  renew_hooks();
}

void ShardedModel::renew_hooks() {
  const auto self = shared_from_this();
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!weights[i].blank.is_floating_point()) continue;
    for (const at::Tensor& handle : weights[i].handles)
      before_gradient(handle, self, [this, i] { scheduler().open_gradient(*this, i); });
  }
}

void ShardedModel::require_its_stream() {
  if (!has_streams(device)) return;
  const c10::Stream current = current_stream(device);
  if (stream_.value_or(current) != current)
    fail(
        "A fully sharded model was used on a second stream. Run all of it on one, from the start.");
  stream_ = current;
}

at::Tensor ShardedModel::twin_of(const Use& use, const at::Tensor& weight, Form form) {
  at::Tensor& twin = use.weight().twins[static_cast<size_t>(form)];
  if (const auto lock = scheduler().lock(); !twin.defined()) {
    const Unobserved plain;
    twin = without_memory({use.weight().blank.numel()}, {1},
                          weight.options().dtype(use.weight().dtype_in(form)),
                          absence_of_twin(use.weight()));
    enter(twin, use.index, form);
  }
  return CastOfWeight::apply(weight, &twin);
}

int64_t ShardedModel::bytes_of_block(size_t block) const {
  int64_t bytes = 0;
  for (const size_t i : blocks[block]) bytes += static_cast<int64_t>(weights[i].blank.nbytes());
  return bytes;
}

}  // namespace torchrig::detail
