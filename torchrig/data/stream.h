#pragma once

#include "torchrig/data/loader.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// A loader over a stream of unknown length. For each epoch, `open(const StreamShard&)` makes a
/// reader, whose next() gives a std::optional of a sample, and nothing at the end. A reader with
/// state_dict() and load_state_dict(), on a c10::IValue, resumes from that state. One thread uses a
/// reader at a time. `collate` turns a std::vector of samples into a batch, on any worker.
template <std::invocable<const StreamShard&> Open, typename Collate>
  requires(!std::same_as<Collate, LoaderOptions>)
auto make_stream_loader(Open open, Collate collate, const LoaderOptions& options = {},
                        const StreamOptions& stream = {}) {
  using Reader = std::invoke_result_t<Open, const StreamShard&>;
  using Sample = decltype(std::declval<Reader&>().next())::value_type;
  using Batch = std::invoke_result_t<Collate&, std::vector<Sample>>;
  constexpr bool kGivesState = requires(Reader reader) { reader.state_dict(); };
  constexpr bool kTakesState =
      requires(Reader reader, c10::IValue state) { reader.load_state_dict(state); };
  static_assert(kGivesState == kTakesState,
                "A reader needs both of state_dict() and load_state_dict(), or neither");

  detail::StreamSource source{.options = stream, .has_state = kGivesState};
  source.open = [open = std::move(open)](const StreamShard& shard) mutable {
    const auto reader = std::make_shared<Reader>(open(shard));
    detail::StreamSource::Reader any{.next = [reader]() -> std::shared_ptr<void> {
      auto sample = reader->next();
      return sample ? std::make_shared<Sample>(std::move(*sample)) : nullptr;
    }};
    if constexpr (kGivesState) {
      any.state = [reader] { return c10::IValue(reader->state_dict()); };
      any.load = [reader](const c10::IValue& state) { reader->load_state_dict(state); };
    }
    return any;
  };
  source.collate = [collate = std::move(collate)](const std::vector<std::shared_ptr<void>>& any) {
    std::vector<Sample> samples;
    samples.reserve(any.size());
    for (const auto& sample : any)
      samples.push_back(std::move(*static_cast<Sample*>(sample.get())));
    return std::make_shared<Batch>(collate(std::move(samples)));
  };
  return Loader<Batch>(std::move(source), options);
}

/// The same for samples that are tensors, or examples of tensors, which are stacked. Other samples
/// come as a std::vector.
template <std::invocable<const StreamShard&> Open>
auto make_stream_loader(Open open, const LoaderOptions& options = {},
                        const StreamOptions& stream = {}) {
  const auto stack = []<typename Sample>(std::vector<Sample> samples) {  // NOLINT(*-param)
    if constexpr (std::same_as<Sample, at::Tensor>) {
      return detail::stack_samples(samples, {});
    } else {
      return detail::collate(std::move(samples), {});
    }
  };
  return make_stream_loader(std::move(open), stack, options, stream);
}

}  // namespace torchrig
#pragma GCC visibility pop
