#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)
namespace torchrig {

/// What a sampler is asked to arrange.
struct Epoch {
  int64_t number = 0;
  /// This epoch's own. LibTorch's random functions and random_engine() already start from it.
  uint64_t seed = 0;
  /// The dataset's size.
  int64_t samples = 0;
  /// LoaderOptions::shuffle.
  bool shuffle = false;
};

/// Chooses an epoch's samples, for all ranks together; the loader deals them out. It is made from
/// a function of an Epoch, which must give the same on all ranks, and may be called more than once.
class Sampler {
 public:
  /// Indices, which the loader cuts into batches. They may repeat samples, or leave some out.
  using Order = std::vector<size_t>;
  /// Whole batches, each for one rank.
  using Batches = std::vector<Order>;

  Sampler() = default;

  template <std::invocable<const Epoch&> Function>
  Sampler(Function function) {  // NOLINT(*-explicit-*)
    if constexpr (std::same_as<std::invoke_result_t<Function, const Epoch&>, Batches>) {
      batches_ = std::move(function);
    } else {
      order_ = std::move(function);
    }
  }

  explicit operator bool() const { return order_ || batches_; }
  bool makes_batches() const { return static_cast<bool>(batches_); }
  Order order(const Epoch& epoch) const { return order_(epoch); }
  Batches batches(const Epoch& epoch) const { return batches_(epoch); }

 private:
  std::function<Order(const Epoch&)> order_;
  std::function<Batches(const Epoch&)> batches_;
};

struct WeightedOptions {
  /// Samples in an epoch, for all ranks together. By default the dataset's size.
  std::optional<int64_t> draws = {};
  bool replacement = true;
};

/// Draws each sample in proportion to its weight. The weights are read when an epoch starts, so
/// they can be changed in place.
Sampler weighted_sampler(const at::Tensor& weights, const WeightedOptions& options = {});

/// Makes batches of samples of similar length, in which the number of samples times the greatest
/// length is at most `max_tokens`. Each sample comes once.
Sampler length_sampler(std::vector<int64_t> lengths, int64_t max_tokens);
Sampler length_sampler(std::function<int64_t(size_t index)> length_of, int64_t max_tokens);

}  // namespace torchrig
#pragma GCC visibility pop
