// Attention with an online softmax, so that the scores never leave the first-level cache.

namespace torchrig::detail::HWY_NAMESPACE {

// One thread's packed keys and values, and its running results for a block of queries.
class AttentionBlock {
 public:
  static constexpr int64_t kQueries = 16 * kTileRows;

  explicit AttentionBlock(const Attention& attention)
      : a_(attention),
        width_(padded(attention.value_depth, kTileColumns)),
        keys_(padded(attention.keys, kTileColumns) * attention.depth),
        values_(attention.keys * width_),
        results_((kQueries * width_) + (kTileRows * kKeys)) {}

  void run(int64_t batch, int64_t head, Range queries) {
    if (a_.starts != nullptr) {
      a_.keys = a_.starts[batch + 1] - a_.starts[batch];
      for (; queries.end > std::max(queries.begin, a_.keys); --queries.end)
        std::fill_n(a_.out.at(batch, head, queries.end - 1), a_.value_depth, 0.0F);
      if (queries.size() == 0) return;
    }
    pack(batch, head / a_.group);
    most_.fill(-INFINITY);
    total_.fill(0);
    for (int64_t first = 0; first < a_.keys; first += kKeys) {
      for (int64_t q = queries.begin; q < queries.end; q += kTileRows) {
        const Range strip{q, std::min(q + kTileRows, queries.end)};
        if (!a_.is_causal || first < strip.end)
          attend(batch, head, strip, q - queries.begin, first);
      }
    }
    for (int64_t r = 0; r < queries.size(); ++r) {
      const Vector factor = splat(total_[r] == 0 ? 0 : 1 / total_[r]);
      float* const out = a_.out.at(batch, head, queries.begin + r);
      for_vectors(a_.value_depth, [&](int64_t i, auto lanes) HWY_ATTR {
        lanes.store(hn::Mul(Whole::load(result(r) + i), factor), out + i);
      });
    }
  }

 private:
  static constexpr int64_t kKeys = 256;

  float* result(int64_t row) const { return results_.data() + (row * width_); }
  float* scores(int64_t row) const { return result(kQueries) + (row * kKeys); }

  void pack(int64_t batch, int64_t head) {
    if (std::exchange(packed_, {batch, head}) == std::pair(batch, head)) return;
    pack_panels({a_.key.at(batch, head, 0), 1, a_.key.strides[2]}, a_.depth, a_.keys, keys_.data());
    for (int64_t first = 0; first < a_.keys; first += kKeys) {
      pack_panels({a_.value.at(batch, head, first), a_.value.strides[2], 1},
                  std::min(kKeys, a_.keys - first), a_.value_depth,
                  values_.data() + (first * width_));
    }
  }

  // `row` is the strip's place in the block.
  void attend(int64_t batch, int64_t head, Range strip, int64_t row, int64_t first) {
    const int64_t packed = std::min(kKeys, a_.keys - first);
    const int64_t count = a_.is_causal ? std::min(packed, strip.end - first) : packed;
    multiply_panels<Duty::kFetchLeft>({.depth = a_.depth,
                                       .left = a_.query.at(batch, head, strip.begin),
                                       .left_stride = a_.query.strides[2],
                                       .right = keys_.data() + (first * a_.depth),
                                       .out = scores(0),
                                       .out_stride = kKeys,
                                       .alpha = a_.scale},
                                      strip.size(), padded(count, kLanes));
    std::array<float, 16> most{};
    for (int64_t r = 0; r < strip.size(); ++r)
      most[r] = mask(batch, head, strip.begin + r, {first, first + count}, scores(r));
    for (int64_t r = 0; r < strip.size(); ++r) weigh(scores(r), count, most[r], row + r, first > 0);
    for (int64_t c = 0; c < a_.value_depth; c += kTileColumns) {
      multiply_panels<Duty::kFetchLeft>({.depth = count,
                                         .left = scores(0),
                                         .left_stride = kKeys,
                                         .right = values_.data() + (first * width_) + (c * packed),
                                         .out = result(row) + c,
                                         .out_stride = width_,
                                         .beta = first > 0 ? 1.0F : 0.0F},
                                        strip.size(),
                                        std::min(kTileColumns, padded(a_.value_depth - c, kLanes)));
    }
  }

  // Gives -inf to the keys that the query may not see, and to the lanes past them all. Returns the
  // largest score.
  float mask(int64_t batch, int64_t head, int64_t query, Range keys, float* row) const {
    const int64_t seen =
        a_.is_causal ? std::clamp<int64_t>(query + 1 - keys.begin, 0, keys.size()) : keys.size();
    const auto from = [&](const auto& view) {
      return view.data != nullptr ? view.at(batch, head, query) + keys.begin : nullptr;
    };
    const float* const added = from(a_.added);
    const uint8_t* const allowed = from(a_.allowed);
    Vector most = splat(-INFINITY);
    for_vectors(seen, [&](int64_t i, auto lanes) HWY_ATTR {
      Vector score = Whole::load(row + i);
      if (added != nullptr) score = hn::Add(score, lanes.load(added + i));
      if (allowed != nullptr) {
        const hn::RebindToSigned<Floats> ints;
        const auto flags =
            hn::PromoteTo(ints, hn::LoadN(hn::Rebind<uint8_t, Floats>(), allowed + i, seen - i));
        score = hn::Add(score,
                        hn::IfThenElseZero(hn::RebindMask(Floats(), hn::Eq(flags, hn::Zero(ints))),
                                           splat(-INFINITY)));
      }
      score = lanes.or_else(score, -INFINITY);
      Whole::store(score, row + i);
      most = hn::Max(most, score);
    });
    for (int64_t i = padded(seen, kLanes); i < keys.size(); i += kLanes)
      Whole::store(splat(-INFINITY), row + i);
    return hn::ReduceMax(Floats(), most);
  }

  // Turns the scores into weights, and brings the earlier results to the same scale.
  void weigh(float* row, int64_t count, float most, int64_t index, bool has_earlier) {
    const float before = most_[index];
    most_[index] = std::max(before, most);
    const Vector level = splat(most_[index] == -INFINITY ? 0 : most_[index]);
    Vector sum = splat(0);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector weight = exponential(hn::Sub(Whole::load(row + i), level));
      Whole::store(weight, row + i);
      sum = hn::Add(sum, weight);
    }
    if (has_earlier && most_[index] != before) {
      const Vector factor = exponential(hn::Sub(splat(before), level));
      float* const earlier = result(index);
      for (int64_t i = 0; i < a_.value_depth; i += kLanes)
        Whole::store(hn::Mul(Whole::load(earlier + i), factor), earlier + i);
      total_[index] *= hn::GetLane(factor);
    }
    total_[index] += hn::ReduceSum(Floats(), sum);
  }

  Attention a_;
  int64_t width_;
  Scratch keys_;
  Scratch values_;
  Scratch results_;
  std::pair<int64_t, int64_t> packed_{-1, -1};
  std::array<float, kQueries> most_{};
  std::array<float, kQueries> total_{};
};

inline void attention(const Attention& a) {
  const int64_t blocks = pieces(a.queries, AttentionBlock::kQueries);
  const int64_t heads = a.batch * a.heads;
  // Packing a head costs about as much as eight queries.
  const int64_t terms =
      heads * (a.queries + 8) * a.keys * (a.depth + a.value_depth + kElementTerms);
  in_parallel(terms, [&](Portion portion) HWY_ATTR {
    AttentionBlock block(a);
    const Range tasks = portion.of(heads * blocks);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task % blocks * AttentionBlock::kQueries;
      // Where the lengths differ, each thread takes some heads of all of the batch.
      const int64_t index = task / blocks;
      const bool by_head = a.starts != nullptr;
      block.run(by_head ? index % a.batch : index / a.heads,
                by_head ? index / a.batch : index % a.heads,
                {first, std::min(first + AttentionBlock::kQueries, a.queries)});
    }
  });
}

}  // namespace torchrig::detail::HWY_NAMESPACE
