#include "torchrig/data/loader.h"

namespace torchrig {
namespace {

// Calls `make` with the rows of each tensor.
template <typename Batch, typename Make>
Loader<Batch> loader_over_rows(const std::vector<at::Tensor>& tensors, const LoaderOptions& options,
                               Make make) {
  return {detail::IndexedSource{[tensors] { return detail::common_length(tensors); },
                                [tensors, make](int /*worker*/, const auto& indices) {
                                  std::vector<at::Tensor> rows;
                                  rows.reserve(tensors.size());
                                  for (const at::Tensor& tensor : tensors)
                                    rows.push_back(detail::select_rows(tensor, indices));
                                  return std::make_shared<Batch>(make(rows));
                                }},
          options};
}

}  // namespace

Loader<torch::data::Example<>> make_loader(const at::Tensor& data, const at::Tensor& target,
                                           const LoaderOptions& options) {
  using Pair = torch::data::Example<>;
  return loader_over_rows<Pair>({data, target}, options,
                                [](const auto& rows) { return Pair(rows[0], rows[1]); });
}

Loader<at::Tensor> make_loader(const at::Tensor& data, const LoaderOptions& options) {
  return loader_over_rows<at::Tensor>({data}, options, [](const auto& rows) { return rows[0]; });
}

Loader<std::vector<at::Tensor>> make_loader(const std::vector<at::Tensor>& tensors,
                                            const LoaderOptions& options) {
  return loader_over_rows<std::vector<at::Tensor>>(tensors, options, std::identity());
}

}  // namespace torchrig
