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

template <typename Batch>
void move_batch(Batch& batch, at::Device device) {
  if constexpr (std::same_as<Batch, at::Tensor>) {
    if (batch.defined()) batch = batch.to(device);
  } else if constexpr (requires { batch = batch.to(device); }) {
    batch = batch.to(device);
  } else if constexpr (std::ranges::range<Batch>) {
    for (auto& item : batch) move_batch(item, device);
  } else if constexpr (requires { std::tuple_size<Batch>::value; }) {
    std::apply([&](auto&... item) { (move_batch(item, device), ...); }, batch);
  } else if constexpr (requires { typename Batch::DataType; }) {
    move_batch(batch.data, device);
    if constexpr (requires { batch.target; }) move_batch(batch.target, device);
  }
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
      if (batch_) detail::move_batch(*batch_, loader_->device());
    }

    Loader* loader_;
    std::shared_ptr<Batch> batch_;
  };

  using LoaderCore::LoaderCore;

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
