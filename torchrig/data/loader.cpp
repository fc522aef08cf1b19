#include "torchrig/data/loader.h"

namespace torchrig {

Loader<torch::data::Example<>> make_loader(const at::Tensor& data, const at::Tensor& target,
                                           const LoaderOptions& options) {
  return {detail::common_length({data, target}), options,
          [data, target](int /*worker*/, const auto& indices) {
            return std::make_shared<torch::data::Example<>>(detail::select_rows(data, indices),
                                                            detail::select_rows(target, indices));
          }};
}

Loader<at::Tensor> make_loader(const at::Tensor& data, const LoaderOptions& options) {
  return {detail::common_length(data), options, [data](int /*worker*/, const auto& indices) {
            return std::make_shared<at::Tensor>(detail::select_rows(data, indices));
          }};
}

Loader<std::vector<at::Tensor>> make_loader(const std::vector<at::Tensor>& tensors,
                                            const LoaderOptions& options) {
  return {detail::common_length(tensors), options, [tensors](int /*worker*/, const auto& indices) {
            auto batch = std::make_shared<std::vector<at::Tensor>>();
            for (const at::Tensor& tensor : tensors)
              batch->push_back(detail::select_rows(tensor, indices));
            return batch;
          }};
}

}  // namespace torchrig
