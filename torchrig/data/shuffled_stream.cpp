#include "torchrig/data/shuffled_stream.h"

#include "torchrig/core/private_random.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

enum StreamDraws : uint8_t { kForOpening, kForReading, kForShuffling };

}  // namespace

ShuffledStream::ShuffledStream(const StreamSource& source, const StreamShard& shard,
                               const StreamPlace& place)
    : capacity_(std::max<int64_t>(source.options.shuffle_buffer, 1)),
      seed_(shard.seed),
      marks_{{place.state, place.from}} {
  {
    const PrivateRandom random({.seed = derive_seed(seed_, kForOpening)});
    reader_ = source.open(shard);
    if (place.state) {
      reader_.load(place.state->deepcopy());
    } else if (reader_.state) {
      marks_.front().state = std::make_shared<c10::IValue>(reader_.state().deepcopy());
    }
  }
  if (source.can_resume()) replay(place);
  given_ = place.given;
  read_ = place.read;
}

ShuffledStream::Sample ShuffledStream::read(int64_t index) const {
  const PrivateRandom random({.seed = derive_seed(derive_seed(seed_, kForReading), index)});
  return reader_.next();
}

ShuffledStream::Waiting ShuffledStream::draw() {
  const uint64_t slot = derive_seed(derive_seed(seed_, kForShuffling), given_++) % buffer_.size();
  std::swap(buffer_[slot], buffer_.back());
  Waiting drawn = std::move(buffer_.back());
  buffer_.pop_back();
  return drawn;
}

// The draws alone say which samples the buffer had, and where.
void ShuffledStream::replay(const StreamPlace& place) {
  if (place.read == place.given) given_ = read_ = place.given;
  while (given_ < place.given) {
    while (buffer_.size() < capacity_ && read_ < place.read) buffer_.push_back({read_++});
    draw();
  }
  std::map<int64_t, Sample*> wanted;
  for (Waiting& waiting : buffer_) wanted.emplace(waiting.index, &waiting.sample);
  if (read_ != place.read || (!wanted.empty() && wanted.begin()->first < place.from))
    fail(
        "The stream's saved place does not fit its shuffle buffer. Start an epoch with "
        "set_epoch().");
  for (int64_t index = place.from; index < place.read; ++index) {
    Sample sample = read(index);
    if (!sample) {
      fail("The stream ends after ", index, " samples, but had given ", place.read,
           " when it was saved. Restore its data, or start an epoch with set_epoch().");
    }
    if (const auto found = wanted.find(index); found != wanted.end())
      *found->second = std::move(sample);
  }
  marks_.front().waiting = std::ssize(buffer_);
}

ShuffledStream::Sample ShuffledStream::take() {
  while (!ended_ && buffer_.size() < capacity_) {
    Sample sample = read(read_);
    ended_ = !sample;
    if (ended_) break;
    buffer_.push_back({read_++, std::move(sample)});
    ++marks_.back().waiting;
  }
  if (buffer_.empty()) return nullptr;
  Waiting drawn = draw();
  --std::prev(std::ranges::upper_bound(marks_, drawn.index, {}, &Mark::from))->waiting;
  return std::move(drawn.sample);
}

StreamPlace ShuffledStream::place() {
  // A reader that has ended, such as a file that has failed, may have no state to give.
  if (reader_.state && !ended_ && std::cmp_greater_equal(read_ - marks_.back().from, capacity_))
    marks_.push_back({std::make_shared<c10::IValue>(reader_.state().deepcopy()), read_});
  while (marks_.size() > 1 && marks_.front().waiting == 0) marks_.pop_front();
  return {given_, read_, marks_.front().state, marks_.front().from};
}

}  // namespace torchrig::detail
