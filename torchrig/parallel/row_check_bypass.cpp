#include "torchrig/parallel/row_check_bypass.h"

#include <torch/nn/modules/batchnorm.h>

#include "torchrig/module/evaluation.h"

namespace torchrig::detail {
namespace {

template <typename... Stock>
bool is_counter_of(torch::nn::Module& layer, const at::Tensor& counter) {
  return ((typeid(layer) == typeid(Stock) &&
           dynamic_cast<Stock&>(layer).num_batches_tracked.is_same(counter)) ||
          ...);
}

}  // namespace

void RowCheckBypass::begin(torch::nn::Module* layer, const at::Tensor& counter) {
  namespace nn = torch::nn;
  if (layer == nullptr || !layer->is_training() ||
      !is_counter_of<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl>(*layer,
                                                                                    counter)) {
    return;
  }
  set_own_training_flag(layer, false);
  layer_ = layer;
}

bool RowCheckBypass::end() noexcept {
  if (layer_ == nullptr) return false;
  set_own_training_flag(std::exchange(layer_, nullptr), true);
  return true;
}

}  // namespace torchrig::detail
