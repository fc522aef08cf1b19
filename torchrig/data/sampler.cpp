#include "torchrig/data/sampler.h"

#include <ATen/ATen.h>

#include "torchrig/core/private_random.h"
#include "torchrig/core/text.h"
#include "torchrig/data/feed.h"

namespace torchrig {
namespace {

// Samples are sorted in pools of about this many batches. One pool would make the same batches in
// every epoch, and small ones need more padding.
constexpr int64_t kBatchesInPool = 100;

Sampler::Order draw_by_weight(const at::Tensor& given, const WeightedOptions& options,
                              int64_t samples) {
  const at::Tensor weights = given.detach().to(at::kCPU, at::kDouble);
  if (weights.dim() != 1 || weights.size(0) != samples) {
    detail::fail("The sampler's weights have shape ", weights.sizes(), ", but the dataset has ",
                 samples, " samples. Give one weight for each sample.");
  }
  if (samples == 0) return {};
  const at::Tensor possible = (weights > 0).nonzero().view(-1);
  if (!(weights >= 0).all().item<bool>() || !weights.sum().isfinite().item<bool>() ||
      possible.numel() == 0) {
    detail::fail("A sampler's weights must be finite, not negative, and not all zero.");
  }
  const int64_t draws = options.draws.value_or(samples);
  if (!options.replacement && draws > possible.numel()) {
    detail::fail("Without replacement, ", draws, " draws need as many weights above zero, but ",
                 "there are ", possible.numel(), ". Lower WeightedOptions::draws.");
  }
  // at::multinomial refuses more than 2^24 weights.
  const at::Tensor positive = weights.index_select(0, possible);
  at::Tensor chosen;
  if (options.replacement) {
    const at::Tensor ends = positive.cumsum(0);
    chosen = at::searchsorted(ends, at::rand({draws}, at::kDouble) * ends[-1]);
  } else {
    chosen =
        std::get<1>((positive.log() - at::empty_like(positive).exponential_().log()).topk(draws));
  }
  const at::Tensor indices = possible.index_select(0, chosen);
  return {indices.data_ptr<int64_t>(), indices.data_ptr<int64_t>() + draws};
}

Sampler::Batches batch_by_length(const std::vector<int64_t>& lengths, int64_t max_tokens,
                                 const Epoch& epoch) {
  if (std::ssize(lengths) != epoch.samples) {
    detail::fail("The sampler has ", lengths.size(), " lengths, but the dataset has ",
                 epoch.samples, " samples. Give one length for each sample.");
  }
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0 && lengths[i] <= max_tokens) continue;
    detail::fail("Sample ", i, " has the length ", lengths[i], ", but a batch holds from 0 to ",
                 max_tokens, " tokens. Cut the sample, or raise max_tokens.");
  }
  const auto length = [&](size_t i) { return std::max<int64_t>(lengths[i], 1); };
  Sampler::Order order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  if (epoch.shuffle) detail::shuffle_portably(order, epoch.seed);
  Sampler::Batches batches;
  for (auto next = order.begin(); next != order.end();) {
    auto end = epoch.shuffle ? next : order.end();
    for (int64_t tokens = 0; end != order.end() && tokens / kBatchesInPool < max_tokens; ++end)
      tokens += length(*end);
    // The first of a batch is then its longest.
    std::ranges::stable_sort(next, end, std::greater(), length);
    while (next != end) {
      const auto count = std::min<int64_t>(max_tokens / length(*next), end - next);
      batches.emplace_back(next, next + count);
      next += count;
    }
  }
  if (epoch.shuffle) detail::shuffle_portably(batches, detail::derive_seed(epoch.seed, 0));
  return batches;
}

void require_token_budget(int64_t max_tokens) {
  if (max_tokens < 1) detail::fail("max_tokens must be at least 1, but is ", max_tokens, '.');
}

}  // namespace

Sampler weighted_sampler(const at::Tensor& weights, const WeightedOptions& options) {
  if (!weights.defined() || options.draws.value_or(1) < 1)
    detail::fail("A weighted sampler needs a tensor of weights, and at least one draw.");
  return [=](const Epoch& epoch) { return draw_by_weight(weights, options, epoch.samples); };
}

Sampler length_sampler(std::vector<int64_t> lengths, int64_t max_tokens) {
  require_token_budget(max_tokens);
  return [kept = std::make_shared<std::vector<int64_t>>(std::move(lengths)),
          max_tokens](const Epoch& epoch) { return batch_by_length(*kept, max_tokens, epoch); };
}

Sampler length_sampler(std::function<int64_t(size_t index)> length_of, int64_t max_tokens) {
  require_token_budget(max_tokens);
  return [length_of = std::move(length_of), max_tokens](const Epoch& epoch) {
    std::vector<int64_t> lengths(epoch.samples);
    for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = length_of(i);
    return batch_by_length(lengths, max_tokens, epoch);
  };
}

}  // namespace torchrig
