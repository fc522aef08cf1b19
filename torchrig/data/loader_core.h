#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "torchrig/comm/communicator.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct LoaderOptions {
  /// Samples for each rank in one step.
  int64_t batch_size = 1;
  /// Whether each epoch has a new order, which the seed and the epoch's number decide.
  bool shuffle = false;
  /// For training, all ranks take equal batches, so the last step repeats up to size() - 1 samples
  /// of the epoch's start. For evaluation each sample comes exactly once, a rank may take one step
  /// less than another, and each loop starts at the beginning.
  bool evaluation = false;
  /// Whether a last step with smaller batches is left out.
  bool drop_last = false;
  /// Threads that make batches ahead of time; with 0 the caller does. Two or more each get a copy
  /// of the dataset, if it can be copied.
  int workers = 1;
  /// Batches that each worker keeps ready, on the device if there is one.
  int prefetch = 2;
  /// Whether the ranks divide the samples. If not, this rank sees them all.
  bool shard = true;
  /// By default the seed of improve_reproducibility(). Ranks that divide a shuffled order all
  /// take rank 0's, so making such a loader is collective.
  std::optional<uint64_t> seed = {};
  /// By default world.device(), or the CPU if there is no World.
  std::optional<at::Device> device = {};
  /// The ranks that divide the samples. By default the world.
  std::optional<Communicator> communicator = {};
};

namespace detail {

/// All of a loader that does not depend on its type of batch. One thread iterates over it.
class LoaderCore {
 public:
  using AnyBatch = std::shared_ptr<void>;
  using Fetch = std::function<AnyBatch(int worker, const std::vector<size_t>& indices)>;
  using FindTensors = std::vector<at::Tensor*> (*)(void* batch);

  LoaderCore(std::optional<size_t> samples, const LoaderOptions& options, Fetch fetch,
             FindTensors tensors_in);
  LoaderCore(LoaderCore&& other) noexcept;
  LoaderCore& operator=(LoaderCore&& other) noexcept;
  ~LoaderCore();

  /// The number of epochs that have ended.
  int64_t epoch() const;
  /// Starts that epoch from its beginning.
  void set_epoch(int64_t epoch);
  /// This rank's batches in a whole epoch, and in what is left of this one.
  int64_t size() const;
  int64_t remaining() const;

  /// The seed, the epoch, and how many of its samples all ranks together have been given.
  c10::IValue state_dict() const;
  void load_state_dict(const c10::IValue& state);

 protected:
  AnyBatch first();
  /// Null at the end of the epoch.
  AnyBatch next();
  at::Device device() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Throws unless all tensors have one length, and returns it.
size_t common_length(at::TensorList tensors);
at::Tensor select_rows(const at::Tensor& tensor, const std::vector<size_t>& indices);
/// torch::stack, with an error that names the samples whose shapes differ.
at::Tensor stack_samples(at::TensorList samples, const std::vector<size_t>& indices);

}  // namespace detail
}  // namespace torchrig
#pragma GCC visibility pop
