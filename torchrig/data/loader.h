#pragma once

#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include <torch/data/example.h>

#include "torchrig/data/loader_core.h"

#pragma GCC visibility push(default)
namespace torchrig {
namespace detail {

/// Calls `visit` with each tensor in the batch, and each other part that has a to(device).
template <typename Batch, typename Visit>
void for_each_movable(Batch& batch, const Visit& visit) {
  if constexpr (std::same_as<Batch, at::Tensor>) {
    if (batch.defined()) visit(batch);
  } else if constexpr (requires(at::Device device) { batch = batch.to(device); }) {
    visit(batch);
  } else if constexpr (std::ranges::range<Batch>) {
    for (auto& item : batch) for_each_movable(item, visit);
  } else if constexpr (requires { std::tuple_size<Batch>::value; }) {
    std::apply([&](auto&... item) { (for_each_movable(item, visit), ...); }, batch);
  } else if constexpr (requires { typename Batch::DataType; }) {
    for_each_movable(batch.data, visit);
    if constexpr (requires { batch.target; }) for_each_movable(batch.target, visit);
  }
}

template <typename Batch>
std::vector<at::Tensor*> tensors_in(void* batch) {
  std::vector<at::Tensor*> tensors;
  for_each_movable(*static_cast<Batch*>(batch), [&]<typename Part>(Part& part) {
    if constexpr (std::same_as<Part, at::Tensor>) tensors.push_back(&part);
  });
  return tensors;
}

/// Stacks a list of examples. Any other batch, such as one that is stacked already, stays as it is.
template <typename Batch>
// NOLINTNEXTLINE(performance-unnecessary-value-param): the last branch moves it.
auto collate(Batch batch, const std::vector<size_t>& indices) {
  [[maybe_unused]] const auto stack = [&](const auto& examples, auto member) {
    std::vector<at::Tensor> samples;
    samples.reserve(examples.size());
    for (const auto& example : examples) samples.push_back(example.*member);
    return stack_samples(samples, indices);
  };
  using Pair = torch::data::Example<>;
  using Single = torch::data::TensorExample;
  if constexpr (std::same_as<Batch, std::vector<Pair>>) {
    return Pair(stack(batch, &Pair::data), stack(batch, &Pair::target));
  } else if constexpr (std::same_as<Batch, std::vector<Single>>) {
    return Single(stack(batch, &Single::data));
  } else {
    return batch;
  }
}

}  // namespace detail

/// This rank's batches. One loop over it is one epoch, or what is left of it after a `break` or a
/// resume. In the dataset, LibTorch's random functions and random_engine() depend only on the seed
/// and the batch's place, so augmentation is the same for any number of workers.
template <typename Batch>
class Loader : public detail::LoaderCore {
 public:
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Iterator(Loader* loader, const AnyBatch& batch) : loader_(loader) { hold(batch); }
    Batch& operator*() const { return *batch_; }
    Batch* operator->() const { return batch_.get(); }
    Iterator& operator++() {
      batch_.reset();
      hold(loader_->next());
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

   private:
    void hold(const AnyBatch& batch) {
      batch_ = std::static_pointer_cast<Batch>(batch);
      // What the workers could not send ahead.
      at::Device device = loader_->device();
      if (batch_) detail::for_each_movable(*batch_, [&](auto& part) { part = part.to(device); });
    }

    Loader* loader_;
    std::shared_ptr<Batch> batch_;
  };

  Loader(std::optional<size_t> samples, const LoaderOptions& options, Fetch fetch)
      : LoaderCore(samples, options, std::move(fetch), &detail::tensors_in<Batch>) {}

  Iterator begin() { return {this, first()}; }
  std::default_sentinel_t end() const { return {}; }
};

/// A loader over a LibTorch dataset. Examples of tensors are stacked into `data` and `target`.
template <typename Dataset>
  requires requires(Dataset dataset, std::vector<size_t> indices) { dataset.get_batch(indices); }
auto make_loader(Dataset dataset, const LoaderOptions& options = {}) {
  using Indices = std::vector<size_t>;
  using Batch = decltype(detail::collate(dataset.get_batch(Indices()), Indices()));
  const std::optional<size_t> samples = dataset.size();
  std::vector copies{std::make_shared<Dataset>(std::move(dataset))};
  if constexpr (std::is_copy_constructible_v<Dataset>) {
    while (std::cmp_less(copies.size(), std::min(options.workers, 1024))) {
      copies.push_back(std::make_shared<Dataset>(*copies[0]));
    }
  }
  return Loader<Batch>(samples, options, [copies](int worker, const Indices& indices) {
    return std::make_shared<Batch>(
        detail::collate(copies[worker % copies.size()]->get_batch(indices), indices));
  });
}

/// Loaders over the rows of tensors.
Loader<torch::data::Example<>> make_loader(const at::Tensor& data, const at::Tensor& target,
                                           const LoaderOptions& options = {});
Loader<at::Tensor> make_loader(const at::Tensor& data, const LoaderOptions& options = {});
Loader<std::vector<at::Tensor>> make_loader(const std::vector<at::Tensor>& tensors,
                                            const LoaderOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
