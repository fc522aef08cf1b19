#include <future>
#include <mutex>

#include <ATen/ATen.h>

#include "torchrig/core/warnings.h"
#include "torchrig/data/feed.h"
#include "torchrig/data/shuffled_stream.h"

namespace torchrig::detail {
namespace {

constexpr const char* kInexactStream =
    "A stream has no state_dict() and is not replayable, so it does not resume exactly: it is "
    "opened afresh. Give its reader a state, or set StreamOptions::replayable.";

// Unless each rank has a stream of its own, all read the same one, and a step deals its next
// batch_size * ranks samples out in turn.
class StreamFeed : public Feed {
 public:
  StreamFeed(const Deal& deal, StreamSource source)
      : deal_(deal),
        source_(std::move(source)),
        sharers_(source_.options.per_rank ? 1 : deal.ranks) {
    if (deal.options.sampler) fail("A stream has no indices for a sampler to choose from.");
    if (source_.options.shuffle_buffer < 0 ||
        (deal.options.shuffle && source_.options.shuffle_buffer < 2))
      fail("To shuffle a stream, set StreamOptions::shuffle_buffer to 2 or more.");
  }

  int64_t start() override {
    if (place_.given > 0 && !source_.can_resume()) warn_once(kInexactStream);
    stream_.reset();
    dealt_.clear();
    next_step_ = 0;
    started_at_ = place_;
    has_ended_ = false;
    return INT64_MAX / 2;
  }

  Step make(int /*worker*/, int64_t step) override {
    const Dealt dealt = wait_for(step).get();
    if (dealt.samples.empty()) return {};
    const PrivateRandom random(
        {.seed = derive_seed(derive_seed(deal_.epoch_seed(), deal_.rank), dealt.after.given)});
    return {source_.collate(dealt.samples), [this, after = dealt.after] { place_ = after; }};
  }

  bool goes_on(bool here) const override {
    if (deal_.options.evaluation) return here;
    int64_t all = here ? 1 : 0;
    if (deal_.team)
      deal_.team->all_reduce("a stream's step", at::from_blob(&all, {1}, at::kLong), Reduce::Min);
    if (all == 0 && place_.given == 0) {
      fail("The stream has too few samples for one step", here ? " on another rank" : "",
           deal_.options.drop_last ? ". Lower batch_size, or turn drop_last off." : ".");
    }
    return all != 0;
  }

  void rewind() override {
    place_ = {};
    stream_.reset();
    dealt_.clear();
  }

  int64_t size() const override {
    fail("A stream's length is not known. Count its steps instead.");
  }
  int64_t remaining() const override { return size(); }

  void save(const Dict& state) const override {
    if (place_.given > 0 && !source_.can_resume()) rank_zero_warn_once(kInexactStream);
    state.insert("position", place_.given);
    state.insert("read", place_.read);
    if (place_.state) state.insert("reader", *place_.state);
    state.insert("reader_at", place_.from);
    if (place_.later_state) {
      state.insert("later_reader", *place_.later_state);
      state.insert("later_reader_at", place_.later_from);
    }
    state.insert("shuffle_buffer", source_.options.shuffle_buffer);
    state.insert("streams", deal_.ranks / sharers_);
  }

  std::function<void()> prepare_load(const c10::IValue& state) override {
    StreamPlace place{.given = saved_integer(state, "position")};
    if (place.given == 0) return [] {};
    place.read = saved_integer(state, "read");
    place.from = saved_integer(state, "reader_at");
    const bool has_state = state.toGenericDict().contains("reader");
    if (const int64_t streams = saved_integer(state, "streams");
        streams != deal_.ranks / sharers_) {
      rank_zero_warn(concat("The loader was saved with ", streams, " streams, one for each rank, ",
                            "but now has ", deal_.ranks / sharers_, ". Their epoch starts again."));
      return [] {};
    }
    if (const int64_t buffer = saved_integer(state, "shuffle_buffer");
        buffer != source_.options.shuffle_buffer || (has_state && !source_.has_state)) {
      fail("The stream was saved in the middle of an epoch, with a shuffle buffer of ", buffer,
           has_state ? " and its reader's state" : "", ". Change that only between epochs.");
    }
    if (place.from < 0 || place.given < 0 || place.read < std::max(place.from, place.given))
      fail("The stream's saved place makes no sense.");
    if (has_state) place.state = std::make_shared<c10::IValue>(lookup(state, "reader").deepcopy());
    if (state.toGenericDict().contains("later_reader")) {
      place.later_state = std::make_shared<c10::IValue>(lookup(state, "later_reader").deepcopy());
      place.later_from = saved_integer(state, "later_reader_at");
    }
    return [this, place] { place_ = place; };
  }

 private:
  // This rank's samples of a step, and where the stream is after it.
  struct Dealt {
    std::vector<ShuffledStream::Sample> samples;
    StreamPlace after;
  };

  // The stream is read in order, by whichever worker needs it first.
  std::future<Dealt> wait_for(int64_t step) {
    const std::scoped_lock lock(mutex_);
    while (next_step_ <= step) {
      std::packaged_task<Dealt()> task([this] { return deal_step(); });
      task();
      dealt_.emplace(next_step_++, task.get_future());
    }
    return std::move(dealt_.extract(step).mapped());
  }

  StreamShard shard() const {
    if (!source_.options.per_rank) return {deal_.epoch, deal_.epoch_seed()};
    return {deal_.epoch, derive_seed(deal_.epoch_seed(), deal_.rank), static_cast<int>(deal_.rank),
            static_cast<int>(deal_.ranks)};
  }

  Dealt deal_step() {
    // A reader that has thrown is not asked again.
    if (std::exchange(has_ended_, true)) return {};
    if (!stream_) stream_.emplace(source_, shard(), started_at_);
    const LoaderOptions& options = deal_.options;
    std::vector<ShuffledStream::Sample> all;
    const auto is_full = [&] { return std::ssize(all) / sharers_ == options.batch_size; };
    while (!is_full()) {
      ShuffledStream::Sample sample = stream_->take();
      if (!sample) break;
      all.push_back(std::move(sample));
    }
    if (options.drop_last && !is_full()) return {};
    Dealt dealt{{}, stream_->place()};
    const int64_t end = options.evaluation ? std::ssize(all) : round_up(std::ssize(all), sharers_);
    // Where the last step is filled up, a rank gets a sample that it does not have yet.
    for (int64_t at = deal_.rank % sharers_; at < end; at += sharers_)
      dealt.samples.push_back(all[at % std::ssize(all)]);
    has_ended_ = !is_full();
    return dealt;
  }

  const Deal& deal_;
  StreamSource source_;
  int64_t sharers_;  // The ranks that read one stream.
  StreamPlace place_;

  // The workers', under the mutex.
  std::mutex mutex_;
  StreamPlace started_at_;
  std::optional<ShuffledStream> stream_;
  std::map<int64_t, std::future<Dealt>> dealt_;
  int64_t next_step_ = 0;
  bool has_ended_ = false;
};

}  // namespace

std::unique_ptr<Feed> make_feed(const Deal& deal, StreamSource source) {
  return std::make_unique<StreamFeed>(deal, std::move(source));
}

}  // namespace torchrig::detail
