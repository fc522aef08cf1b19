#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <typeinfo>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "torchrig/comm/communicator.h"
#include "torchrig/data/sampler.h"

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
  /// Chooses each epoch's samples. The start of an epoch is then collective.
  Sampler sampler = {};
  /// Whether the dataset is asked for its size at the start of each epoch, which is then
  /// collective. It may start empty.
  bool grows = false;
};

struct StreamOptions {
  /// How many samples wait in a buffer, from which each is drawn at random. 0 keeps their order.
  int64_t shuffle_buffer = 0;
  /// Whether each rank opens a stream of its own. Training then ends on all when one has ended. If
  /// not, all ranks read the same stream, and take its samples in turn.
  bool per_rank = false;
  /// Whether opening it again gives the same samples, so that it can resume by reading past them.
  bool replayable = false;
};

/// Which stream to open.
struct StreamShard {
  int64_t epoch = 0;
  /// This stream's own, in this epoch.
  uint64_t seed = 0;
  /// 0 of 1, unless StreamOptions::per_rank is set.
  int rank = 0;
  int ranks = 1;
};

namespace detail {

/// A dataset, without its types.
struct IndexedSource {
  using Fetch =
      std::function<std::shared_ptr<void>(int worker, const std::vector<size_t>& indices)>;
  std::function<std::optional<size_t>()> size;
  Fetch fetch;
};

/// A stream, without its types.
struct StreamSource {
  struct Reader {
    /// Null at the end.
    std::function<std::shared_ptr<void>()> next;
    std::function<c10::IValue()> state = nullptr;
    std::function<void(const c10::IValue&)> load = nullptr;
  };
  StreamOptions options;
  bool has_state = false;
  std::function<Reader(const StreamShard&)> open = nullptr;
  /// May move from the samples.
  std::function<std::shared_ptr<void>(const std::vector<std::shared_ptr<void>>&)> collate = nullptr;

  bool can_resume() const { return has_state || options.replayable; }
};

/// All of a loader that does not depend on its type of batch. One thread iterates over it.
class LoaderCore {
 public:
  using AnyBatch = std::shared_ptr<void>;
  using Fetch = IndexedSource::Fetch;
  using FindTensors = std::vector<at::Tensor*> (*)(void* batch);

  LoaderCore(IndexedSource source, const LoaderOptions& options, FindTensors tensors_in);
  LoaderCore(StreamSource source, const LoaderOptions& options, FindTensors tensors_in);
  LoaderCore(LoaderCore&& other) noexcept;
  LoaderCore& operator=(LoaderCore&& other) noexcept;
  ~LoaderCore();

  /// The number of epochs that have ended.
  int64_t epoch() const;
  /// Starts that epoch from its beginning.
  void set_epoch(int64_t epoch);
  /// This rank's batches in a whole epoch, and in what is left of this one. A stream throws.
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
  /// Warns, once for each type, that such a part of a batch stays where it is.
  void left_behind(const std::type_info& type) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Throws unless all tensors have one length, and returns it.
size_t common_length(at::TensorList tensors);
at::Tensor select_rows(const at::Tensor& tensor, const std::vector<size_t>& indices);
/// torch::stack, with an error that names the samples whose shapes differ: by their
/// `indices`, or without those by their places in the batch.
at::Tensor stack_samples(at::TensorList samples, const std::vector<size_t>& indices);

}  // namespace detail
}  // namespace torchrig
#pragma GCC visibility pop
