#include "torchrig/server/scheduling/batch.h"

#include <algorithm>

#include <ATen/ops/cat.h>

#include "torchrig/server/scheduling/padding.h"

namespace torchrig::detail {

std::vector<Batch> parts_of(Batch batch) {
  std::vector<Batch> parts;
  for (auto start = batch.begin(); start != batch.end();) {
    const auto end = std::find_if(start, batch.end(), [&](const PreparedRequest& each) {
      return each.callee != start->callee;
    });
    parts.emplace_back(std::exchange(start, end), end);
  }
  return parts;
}

int64_t count_rows(Batch batch) {
  int64_t rows = 0;
  for (const PreparedRequest& each : batch) rows += rows_of(each.inputs);
  return rows;
}

TensorsByName joined_inputs(Batch batch) {
  TensorsByName joined = batch[0].inputs;
  Padding padding;
  for (const PreparedRequest& each : batch) padding.add(each.request);
  for (size_t i = 0; batch.size() > 1 && i < joined.size(); ++i) {
    Tensors parts;
    for (const PreparedRequest& each : batch)
      parts.push_back(padding.applied(*find_tensor(each.inputs, joined[i].first), joined[i].first));
    joined[i].second = at::cat(parts);
  }
  return joined;
}

std::vector<int64_t> lengths_in(Batch batch) {
  std::vector<int64_t> lengths;
  for (const PreparedRequest& each : batch) {
    if (!each.request.part) return {};
    std::ranges::copy(each.request.part->lengths, std::back_inserter(lengths));
  }
  if (std::ranges::min(lengths) == std::ranges::max(lengths)) lengths.clear();
  return lengths;
}

std::vector<TensorsByName> split_outputs(TensorsByName outputs, Batch batch, int64_t rows) {
  if (batch.size() == 1) return {std::move(outputs)};
  const bool is_mixed = batch.front().callee != batch.back().callee;
  std::vector<TensorsByName> all(batch.size());
  for (const auto& [name, output] : outputs) {
    if (output.dim() == 0 || output.size(0) != rows) return {};
    int64_t start = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t own = batch[i].inputs[0].second.size(0);
      at::Tensor part = output.narrow(0, std::exchange(start, start + own), own);
      const std::vector<int64_t>& sizes = batch[i].callee->method.last_sizes;
      const int64_t width = is_mixed && all[i].size() < sizes.size() ? sizes[all[i].size()] : -1;
      if (width >= 0 && part.size(-1) > width) part = part.narrow(-1, 0, width).contiguous();
      all[i].emplace_back(name, std::move(part));
    }
  }
  return all;
}

}  // namespace torchrig::detail
