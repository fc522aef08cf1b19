#pragma once

#include "tests/support/support.h"

// Streams of the numbers from 0, each with a random fraction.
namespace streams {

struct Counter {
  std::optional<Tensor> next() {
    if (at == broken) throw std::out_of_range("bad record");
    if (at == end) return std::nullopt;
    if (reads != nullptr) ++*reads;
    return (torch::rand({}, torch::kDouble) / 2) + at++;
  }
  int64_t end;
  int64_t at = 0;
  int64_t broken = -1;
  int64_t* reads = nullptr;
};

struct SavedCounter : Counter {
  c10::IValue state_dict() const { return at; }
  void load_state_dict(const c10::IValue& state) { at = state.toInt(); }
};

template <typename Reader>
auto opener(Reader reader) {
  return [=](const rig::StreamShard&) { return reader; };
}

/// The samples of up to `most` batches.
template <typename Loader>
Tensor taken(Loader&& loader, size_t most = SIZE_MAX) {
  std::vector<Tensor> batches{torch::empty(0, torch::kDouble)};
  for (const Tensor& batch : loader) {
    batches.push_back(batch.cpu());
    if (batches.size() > most) break;
  }
  return torch::cat(batches);
}

inline Tensor whole(const Tensor& samples) {
  return samples.to(torch::kLong);
}

inline Tensor sorted(const Tensor& samples) {
  return std::get<0>(whole(samples).sort());
}

}  // namespace streams
