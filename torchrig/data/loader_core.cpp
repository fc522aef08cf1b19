#include "torchrig/data/loader_core.h"

#include <numeric>

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/private_random.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/values.h"
#include "torchrig/data/prefetcher.h"
#include "torchrig/data/seeds.h"

namespace torchrig::detail {

// An epoch is one order of all samples. A step takes the next batch_size * ranks of them, and deals
// them out in turn. So one number, `position`, says what is left, whatever the number of ranks.
struct LoaderCore::State {
  // A batch, and those of its tensors that are on the device once `arrival` is passed.
  struct Made {
    AnyBatch batch;
    std::vector<at::Tensor> sent = {};
    Fence arrival = nullptr;
  };

  LoaderOptions options;
  Fetch fetch;
  FindTensors tensors_in;
  int64_t samples = 0;
  int64_t rank = 0;
  int64_t ranks = 1;
  at::Device device = at::kCPU;
  std::optional<c10::Stream> copies = {};
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t position = 0;
  bool started = false;
  std::vector<size_t> order = {};
  std::unique_ptr<Prefetcher> prefetcher = nullptr;

  int64_t stride() const { return options.batch_size * ranks; }

  int64_t steps_from(int64_t start) const {
    const int64_t left = std::max<int64_t>(
        0, samples - start - (options.evaluation && !options.drop_last ? rank : 0));
    return options.drop_last ? left / stride() : (left + stride() - 1) / stride();
  }

  void stop() {
    prefetcher.reset();
    started = false;
  }

  void start() {
    started = true;
    if (options.shuffle) {
      order.resize(samples);
      std::iota(order.begin(), order.end(), 0);
      // std::shuffle may differ between standard libraries, and a checkpoint must not.
      std::mt19937_64 engine(derive_seed(seed, epoch));
      for (size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[engine() % i]);
    }
    if (options.workers == 0 || debug_mode()) return;
    prefetcher = std::make_unique<Prefetcher>(
        // A dataset that works on the device does so where the caller would have.
        [this, from = position, of_caller = ThreadDevice(),
         stream = copies ? std::optional(current_stream(device)) : std::nullopt](int worker,
                                                                                 int64_t step) {
          of_caller.apply_to_this_thread();
          const c10::OptionalStreamGuard on_stream(stream);
          return make(worker, from + (step * stride()));
        },
        steps_from(position), options.workers, options.prefetch);
  }

  std::shared_ptr<Made> make(int worker, int64_t start) const {
    const int64_t taken = std::min(stride(), samples - start);
    const int64_t end = start + (options.evaluation ? taken : round_up(taken, ranks));
    std::vector<size_t> indices;
    for (int64_t at = start + rank; at < end; at += ranks) {
      indices.push_back(options.shuffle ? order[at % samples] : at % samples);
    }
    const PrivateRandom random({.seed = derive_seed(derive_seed(seed, epoch), start + rank)});
    auto made = std::make_shared<Made>(Made{fetch(worker, indices)});
    if (copies) send_ahead(*made, *copies);
    return made;
  }

  void send_ahead(Made& made, const c10::Stream& stream) const {
    const NoInterception hidden;
    const c10::StreamGuard on_copies(stream);
    for (at::Tensor* tensor : tensors_in(made.batch.get())) {
      if (tensor->is_cpu() && tensor->layout() == at::kStrided && !tensor->is_nested() &&
          !tensor->is_quantized() && !tensor->requires_grad())
        made.sent.push_back(*tensor = send_to(device, *tensor));
    }
    made.arrival = fence_on(stream);
  }
};

LoaderCore::LoaderCore(std::optional<size_t> samples, const LoaderOptions& options, Fetch fetch,
                       FindTensors tensors_in)
    : state_(std::make_unique<State>(State{options, std::move(fetch), tensors_in})) {
  if (options.batch_size < 1 || options.workers < 0 || options.workers > 1024 ||
      options.prefetch < 1) {
    fail("LoaderOptions need batch_size >= 1, workers from 0 to 1024 and prefetch >= 1, but have ",
         options.batch_size, ", ", options.workers, " and ", options.prefetch, '.');
  }
  if (!samples) fail("A loader needs a dataset whose size() is known.");
  State& s = *state_;
  s.samples = static_cast<int64_t>(*samples);
  s.options.batch_size = std::min(options.batch_size, s.samples + 1);
  s.seed = options.seed ? *options.seed : job_seed();
  if (const auto team =
          options.shard ? team_or_world(options.communicator, "make_loader") : nullptr) {
    s.rank = team->rank();
    s.ranks = team->size();
    if (options.shuffle)
      team->broadcast("make_loader", at::from_blob(&s.seed, {1}, at::kLong), 0, true);
  }
  s.device = options.device.value_or(current_device());
  if (has_streams(s.device)) s.device = s.copies.emplace(new_stream(s.device)).device();

  if (!options.evaluation && size() == 0) {
    fail("The dataset has ", s.samples, " samples, too few for one step",
         options.drop_last ? ". Lower batch_size, or turn drop_last off." : ".");
  }
}

LoaderCore::LoaderCore(LoaderCore&& other) noexcept = default;
LoaderCore& LoaderCore::operator=(LoaderCore&& other) noexcept = default;
LoaderCore::~LoaderCore() = default;

int64_t LoaderCore::epoch() const {
  return state_->epoch;
}

void LoaderCore::set_epoch(int64_t epoch) {
  state_->stop();
  state_->epoch = epoch;
  state_->position = 0;
}

int64_t LoaderCore::size() const {
  return state_->steps_from(0);
}

int64_t LoaderCore::remaining() const {
  return state_->steps_from(state_->position);
}

at::Device LoaderCore::device() const {
  return state_->device;
}

LoaderCore::AnyBatch LoaderCore::first() {
  if (state_->options.evaluation) set_epoch(epoch());
  return next();
}

LoaderCore::AnyBatch LoaderCore::next() {
  State& s = *state_;
  if (remaining() == 0) {
    set_epoch(s.epoch + 1);
    return nullptr;
  }
  if (!s.started) s.start();
  try {
    const auto made = s.prefetcher ? std::static_pointer_cast<State::Made>(s.prefetcher->take())
                                   : s.make(0, s.position);
    take_over(made->arrival, made->sent);
    s.position = std::min(s.samples, s.position + s.stride());
    return made->batch;
  } catch (...) {
    s.stop();  // The next loop tries this batch again.
    throw;
  }
}

c10::IValue LoaderCore::state_dict() const {
  const State& s = *state_;
  return make_dict({{"seed", static_cast<int64_t>(s.seed)},
                    {"epoch", s.epoch},
                    {"position", s.position},
                    {"samples", s.samples}});
}

void LoaderCore::load_state_dict(const c10::IValue& state) {
  State& s = *state_;
  const auto integer = [&](const char* key) {
    const c10::IValue value = lookup(state, key);
    if (!value.isInt()) fail("The loader's saved state lacks the number ", quote(key), '.');
    return value.toInt();
  };
  const int64_t position = integer("position");
  if (position < 0 || (position > 0 && integer("samples") != s.samples)) {
    fail("The loader was saved in the middle of an epoch of ", integer("samples"),
         " samples, but now has ", s.samples, ". Change the data only between epochs.");
  }
  set_epoch(integer("epoch"));
  s.seed = integer("seed");
  s.position = position;
}

size_t common_length(at::TensorList tensors) {
  if (tensors.empty()) fail("A loader needs at least one tensor.");
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.dim() == 0)
      fail("A loader needs tensors with one row for each sample.");
    if (tensor.size(0) != tensors[0].size(0)) {
      fail("The loader's tensors have ", tensors[0].size(0), " and ", tensor.size(0),
           " rows. They need equally many.");
    }
  }
  return tensors[0].size(0);
}

at::Tensor select_rows(const at::Tensor& tensor, const std::vector<size_t>& indices) {
  return tensor.index_select(
      0,
      send_to(tensor.device(), at::tensor(std::vector<int64_t>(indices.begin(), indices.end()))));
}

at::Tensor stack_samples(at::TensorList samples, const std::vector<size_t>& indices) {
  if (!samples[0].defined()) return {};
  for (size_t i = 1; i < samples.size(); ++i) {
    if (samples[i].sizes() != samples[0].sizes()) {
      fail("Sample ", indices[0], " has shape ", samples[0].sizes(), ", but sample ", indices[i],
           " has ", samples[i].sizes(),
           ". Pad them, or map the dataset with a Collate transform of your own.");
    }
  }
  return at::stack(samples);
}

}  // namespace torchrig::detail
