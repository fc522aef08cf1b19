#include "torchrig/data/loader_core.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/warnings.h"
#include "torchrig/data/feed.h"
#include "torchrig/data/prefetcher.h"
#include "torchrig/data/seeds.h"
#include "torchrig/sharding/transfer_scheduler.h"

namespace torchrig::detail {

// Runs a feed's steps on the workers, and brings their batches to the device.
struct LoaderCore::State {
  // A step, and those of its tensors that are on the device once `arrival` is passed.
  struct Made {
    Feed::Step step;
    std::vector<at::Tensor> sent = {};
    Event arrival = nullptr;
  };

  State(const LoaderOptions& options, FindTensors find, bool is_stream)
      : deal{.options = options, .seed = options.seed ? *options.seed : job_seed()},
        tensors_in(find),
        device(options.device.value_or(current_device())) {
    if (options.batch_size < 1 || options.workers < 0 || options.workers > 1024 ||
        options.prefetch < 1) {
      fail(
          "LoaderOptions need batch_size >= 1, workers from 0 to 1024 and prefetch >= 1, but have ",
          options.batch_size, ", ", options.workers, " and ", options.prefetch, '.');
    }
    if (const auto team =
            options.shard ? team_or_world(options.communicator, "make_loader") : nullptr) {
      deal.rank = team->rank();
      deal.ranks = team->size();
      if (options.evaluation) evaluators = team;
      if (is_stream || options.sampler || options.grows) deal.team = team;
      if (is_stream || options.sampler || options.shuffle)
        team->broadcast("make_loader", at::from_blob(&deal.seed, {1}, at::kLong), 0, true);
    }
    if (has_streams(device)) device = copies.emplace(new_stream(device)).device();
  }

  void stop() {
    prefetcher.reset();
    started = false;
  }

  void start() {
    steps = feed->start();
    taken = 0;
    started = true;
    if (deal.options.workers == 0 || debug_mode()) return;
    prefetcher = std::make_unique<Prefetcher>(
        // A dataset that works on the device does so where the caller would have.
        [this, of_caller = ThreadDevice(),
         stream = copies ? std::optional(current_stream(device)) : std::nullopt](int worker,
                                                                                 int64_t step) {
          of_caller.apply_to_this_thread();
          const c10::OptionalStreamGuard on_stream(stream);
          return make(worker, step);
        },
        steps, deal.options.workers, deal.options.prefetch);
  }

  std::shared_ptr<Made> make(int worker, int64_t step) const {
    auto made = std::make_shared<Made>(Made{feed->make(worker, step)});
    if (copies && made->step.batch) send_ahead(*made, *copies);
    return made;
  }

  void send_ahead(Made& made, const c10::Stream& stream) const {
    const NoInterception hidden;
    const c10::StreamGuard on_copies(stream);
    for (at::Tensor* tensor : tensors_in(made.step.batch.get())) {
      if (tensor->is_cpu() && tensor->layout() == at::kStrided && !tensor->is_nested() &&
          !tensor->is_quantized() && !tensor->requires_grad())
        made.sent.push_back(*tensor = send_to(device, *tensor));
    }
    made.arrival = record_event(stream);
  }

  // Null at the end of the epoch.
  AnyBatch take() {
    if (!started) start();
    if (taken == steps) return nullptr;
    const auto made =
        prefetcher ? std::static_pointer_cast<Made>(prefetcher->take()) : make(0, taken);
    if (!feed->goes_on(made->step.batch != nullptr)) return nullptr;
    take_over(made->arrival, made->sent);
    made->step.pass();
    ++taken;
    return made->step.batch;
  }

  Deal deal;
  FindTensors tensors_in;
  at::Device device;
  std::optional<c10::Stream> copies;
  // The ranks that divide an evaluation, and so may have different numbers of batches.
  std::shared_ptr<Team> evaluators;
  std::unique_ptr<Feed> feed;
  bool started = false;
  int64_t steps = 0;  // From the last start.
  int64_t taken = 0;
  std::unique_ptr<Prefetcher> prefetcher;
};

LoaderCore::LoaderCore(IndexedSource source, const LoaderOptions& options, FindTensors tensors_in)
    : state_(std::make_unique<State>(options, tensors_in, false)) {
  state_->feed = make_feed(state_->deal, std::move(source));
}

LoaderCore::LoaderCore(StreamSource source, const LoaderOptions& options, FindTensors tensors_in)
    : state_(std::make_unique<State>(options, tensors_in, true)) {
  state_->feed = make_feed(state_->deal, std::move(source));
}

LoaderCore::LoaderCore(LoaderCore&& other) noexcept = default;
LoaderCore& LoaderCore::operator=(LoaderCore&& other) noexcept = default;
LoaderCore::~LoaderCore() = default;

int64_t LoaderCore::epoch() const {
  return state_->deal.epoch;
}

void LoaderCore::set_epoch(int64_t epoch) {
  state_->stop();
  state_->deal.epoch = epoch;
  state_->feed->rewind();
}

int64_t LoaderCore::size() const {
  return state_->feed->size();
}

int64_t LoaderCore::remaining() const {
  return state_->feed->remaining();
}

at::Device LoaderCore::device() const {
  return state_->device;
}

void LoaderCore::left_behind(const std::type_info& type) const {
  if (device().is_cpu()) return;
  rank_zero_warn_once(concat("A loader cannot look into a ", c10::demangle(type.name()),
                             ", so its tensors do not reach ", device(),
                             ". Declare device_parts() ",
                             "for that type, which returns std::tie of the members to move."));
}

LoaderCore::AnyBatch LoaderCore::first() {
  if (state_->deal.options.evaluation) set_epoch(epoch());
  return next();
}

LoaderCore::AnyBatch LoaderCore::next() {
  try {
    AnyBatch batch = state_->take();
    if (batch) return batch;
    set_epoch(epoch() + 1);
    if (state_->evaluators) TransferScheduler::serve_until_all_are_idle(*state_->evaluators);
    return nullptr;
  } catch (...) {
    state_->stop();  // The next loop tries this batch again.
    throw;
  }
}

c10::IValue LoaderCore::state_dict() const {
  const Dict state =
      make_dict({{"seed", static_cast<int64_t>(state_->deal.seed)}, {"epoch", epoch()}});
  state_->feed->save(state);
  return state;
}

void LoaderCore::load_state_dict(const c10::IValue& state) {
  const int64_t seed = saved_integer(state, "seed");
  const std::function<void()> restore = state_->feed->prepare_load(state);
  set_epoch(saved_integer(state, "epoch"));
  state_->deal.seed = seed;
  restore();
}

int64_t saved_integer(const c10::IValue& state, const char* key) {
  const c10::IValue value = lookup(state, key);
  if (!value.isInt()) fail("The loader's saved state lacks the number ", quote(key), '.');
  return value.toInt();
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
      const auto name = [&](size_t at) {
        return indices.empty() ? concat(at, " of the batch") : concat(indices[at]);
      };
      fail("Sample ", name(0), " has shape ", samples[0].sizes(), ", but sample ", name(i), " has ",
           samples[i].sizes(), ". Pad them, in a collate function.");
    }
  }
  return at::stack(samples);
}

}  // namespace torchrig::detail
