#pragma once

#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include <torch/data/example.h>

#include "torchrig/core/error.h"
#include "torchrig/data/batch_parts.h"
#include "torchrig/data/loader_core.h"

#pragma GCC visibility push(default)
namespace torchrig {
namespace detail {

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

template <typename Dataset>
concept IndexedDataset =
    requires(Dataset dataset, std::vector<size_t> indices) { dataset.get_batch(indices); };

/// A vector of samples, as a dataset.
template <typename Sample>
struct SampleList {
  std::shared_ptr<const std::vector<Sample>> samples;

  std::optional<size_t> size() const { return samples->size(); }
  std::vector<Sample> get_batch(const std::vector<size_t>& indices) const {
    std::vector<Sample> batch;
    batch.reserve(indices.size());
    for (const size_t index : indices) batch.push_back(samples->at(index));
    return batch;
  }
};

/// The datasets that the workers use.
template <IndexedDataset Dataset>
auto for_workers(std::shared_ptr<Dataset> shared, int /*workers*/) {
  return std::vector{std::move(shared)};
}

template <IndexedDataset Dataset>
auto for_workers(Dataset dataset, int workers) {
  std::vector copies{std::make_shared<Dataset>(std::move(dataset))};
  if constexpr (std::is_copy_constructible_v<Dataset>) {
    while (std::cmp_less(copies.size(), std::min(workers, 1024))) {
      copies.push_back(std::make_shared<Dataset>(*copies[0]));
    }
  }
  return copies;
}

template <typename Sample>
auto for_workers(std::shared_ptr<std::vector<Sample>> samples, int /*workers*/) {
  return std::vector{std::make_shared<SampleList<Sample>>(SampleList<Sample>{std::move(samples)})};
}

template <typename Sample>
auto for_workers(std::vector<Sample> samples, int workers) {
  return for_workers(std::make_shared<std::vector<Sample>>(std::move(samples)), workers);
}

}  // namespace detail

/// This rank's batches. One loop over it is one epoch, or what is left of it after a `break` or a
/// resume. In the dataset, LibTorch's random functions and random_engine() depend only on the seed
/// and the batch's place, so augmentation is the same for any number of workers.
///
/// Tensors reach the device from within examples, containers, tuples and optionals. For a type of
/// your own, declare `auto device_parts(Type& batch) { return std::tie(batch.a, batch.b); }` in its
/// namespace, or give it a `to(device)` that returns it moved.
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
      if (!batch_) return;
      detail::for_each_movable(
          *batch_, [&](auto& part) { part = part.to(device); },
          [&](const std::type_info& type) { loader_->left_behind(type); });
    }

    Loader* loader_;
    std::shared_ptr<Batch> batch_;
  };

  Loader(std::optional<size_t> samples, const LoaderOptions& options, Fetch fetch)
      : Loader(detail::IndexedSource{[samples] { return samples; }, std::move(fetch)}, options) {}
  Loader(detail::IndexedSource source, const LoaderOptions& options)
      : LoaderCore(std::move(source), options, &detail::tensors_in<Batch>) {}
  Loader(detail::StreamSource source, const LoaderOptions& options)
      : LoaderCore(std::move(source), options, &detail::tensors_in<Batch>) {}

  Iterator begin() { return {this, first()}; }
  std::default_sentinel_t end() const { return {}; }
};

namespace detail {

template <typename Dataset, typename Finish>
auto loader_over(std::vector<std::shared_ptr<Dataset>> copies, Finish finish,
                 const LoaderOptions& options) {
  using Indices = std::vector<size_t>;
  using Batch = decltype(finish(copies[0]->get_batch(Indices()), Indices()));
  return Loader<Batch>(
      IndexedSource{[first = copies[0]] { return std::optional<size_t>(first->size()); },
                    [copies, finish = std::move(finish)](int worker, const Indices& indices) {
                      return std::make_shared<Batch>(
                          finish(copies[worker % copies.size()]->get_batch(indices), indices));
                    }},
      options);
}

}  // namespace detail

/// A loader over a LibTorch dataset. Examples of tensors are stacked into `data` and `target`. A
/// std::shared_ptr to a dataset is not copied, so the program can add to it.
template <typename Dataset>
  requires detail::IndexedDataset<Dataset> || detail::IndexedDataset<typename Dataset::element_type>
auto make_loader(Dataset dataset, const LoaderOptions& options = {}) {
  return detail::loader_over(
      detail::for_workers(std::move(dataset), options.workers),
      [](auto batch, const auto& indices) { return detail::collate(std::move(batch), indices); },
      options);
}

/// A loader whose batches `collate` makes, on any worker, from a std::vector of samples. These come
/// from a LibTorch dataset, a std::vector, or a std::shared_ptr to either.
template <typename Dataset, typename Collate>
  requires requires(Dataset dataset, const Collate& collate, std::vector<size_t> indices) {
    collate(detail::for_workers(std::move(dataset), 1)[0]->get_batch(indices));
  }
auto make_loader(Dataset dataset, Collate collate, const LoaderOptions& options = {}) {
  if (options.grows && (std::ranges::range<Dataset> && !detail::IndexedDataset<Dataset>))
    throw Error("The loader's copy of a vector cannot grow. Pass a std::shared_ptr to the vector.");
  return detail::loader_over(
      detail::for_workers(std::move(dataset), options.workers),
      [collate = std::move(collate)](auto samples, const auto& /*indices*/) {  // NOLINT(*-param)
        return collate(std::move(samples));
      },
      options);
}

/// Loaders over the rows of tensors.
Loader<torch::data::Example<>> make_loader(const at::Tensor& data, const at::Tensor& target,
                                           const LoaderOptions& options = {});
Loader<at::Tensor> make_loader(const at::Tensor& data, const LoaderOptions& options = {});
Loader<std::vector<at::Tensor>> make_loader(const std::vector<at::Tensor>& tensors,
                                            const LoaderOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
