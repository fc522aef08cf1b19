#include "torchrig/data/shuffled_stream.h"

#include <ATen/ATen.h>

#include "torchrig/core/private_random.h"
#include "torchrig/core/text.h"
#include "torchrig/core/values.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

enum StreamDraws : uint8_t { kForOpening, kForReading, kForShuffling };

// Whether the numbers and tensors in two states are the same.
bool is_same_state(const c10::IValue& a, const c10::IValue& b) {
  if (a.isTensor() && b.isTensor() && a.toTensor().defined() && b.toTensor().defined()) {
    const at::Tensor x = a.toTensor().cpu();
    const at::Tensor y = b.toTensor().cpu();
    return x.sizes() == y.sizes() && (x.eq(y) | (x.ne(x) & y.ne(y))).all().item<bool>();
  }
  if (a.isGenericDict() && b.isGenericDict()) {
    const auto other = b.toGenericDict();
    return std::all_of(a.toGenericDict().begin(), a.toGenericDict().end(), [&](const auto& entry) {
      return other.contains(entry.key()) && is_same_state(entry.value(), other.at(entry.key()));
    });
  }
  if ((a.isList() || a.isTuple()) && (b.isList() || b.isTuple()))
    return std::ranges::equal(items_of(a, ""), items_of(b, ""), is_same_state);
  return concat(a) == concat(b);
}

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
    if (place.later_state && reader_.state && index + 1 == place.later_from &&
        !is_same_state(*place.later_state, reader_.state())) {
      warn_once(
          "A stream does not resume exactly: reading again from its saved state has led to another "
          "state. If its samples depend on the model, use no shuffle buffer.");
    }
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
  StreamPlace place{given_, read_, marks_.front().state, marks_.front().from};
  if (marks_.size() > 1)
    std::tie(place.later_state, place.later_from) =
        std::tie(marks_.back().state, marks_.back().from);
  return place;
}

}  // namespace torchrig::detail
