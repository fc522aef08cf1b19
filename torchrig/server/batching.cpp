#include "torchrig/server/batching.h"

#include <ATen/ATen.h>

namespace torchrig::detail {

int64_t rows_of(const TensorsByName& inputs) {
  const auto rows = [](const auto& input) {
    return input.second.dim() > 0 ? input.second.size(0) : 0;
  };
  return !inputs.empty() && std::ranges::count(inputs, rows(inputs[0]), rows) == std::ssize(inputs)
             ? rows(inputs[0])
             : 0;
}

bool can_join(const TensorsByName& a, const TensorsByName& b) {
  return rows_of(a) > 0 && rows_of(b) > 0 && a.size() == b.size() &&
         std::ranges::all_of(a, [&](const auto& input) {
           const auto other = std::ranges::find(b, input.first, &TensorsByName::value_type::first);
           return other != b.end() && other->second.dtype() == input.second.dtype() &&
                  other->second.sizes().slice(1) == input.second.sizes().slice(1);
         });
}

std::vector<TensorsByName> run_joined(ServedModel& model, const std::vector<Tensors>& requests,
                                      int runner) {
  if (requests.size() == 1) return {model.run(requests[0], runner, 1)};
  Tensors joined;
  for (size_t i = 0; i < requests[0].size(); ++i) {
    Tensors parts;
    for (const Tensors& request : requests) parts.push_back(request[i]);
    joined.push_back(at::cat(parts));
  }
  std::vector<TensorsByName> results(requests.size());
  for (const auto& [name, output] : model.run(joined, runner, requests.size())) {
    if (output.dim() == 0 || output.size(0) != joined[0].size(0)) {
      model.is_batched = false;
      throw StatusError(kModelFailed, "The output ", quote(name),
                        " has no row for each row of the inputs.");
    }
    int64_t start = 0;
    for (size_t i = 0; i < requests.size(); start += requests[i++][0].size(0))
      results[i].emplace_back(name, output.narrow(0, start, requests[i][0].size(0)));
  }
  return results;
}

}  // namespace torchrig::detail
