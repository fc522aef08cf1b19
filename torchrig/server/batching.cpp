#include "torchrig/server/batching.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace torchrig::detail {
namespace {

// Other values that a model is likely to take: floats keep their signs, ids stay in range, and
// masks stay as they are.
Tensors companion_of(const Tensors& inputs) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  Tensors others;
  for (const at::Tensor& input : inputs) {
    const auto noise = [&] { return at::rand(input.sizes(), generator, at::kDouble); };
    const at::Tensor wide = input.to(at::kDouble);
    const at::Tensor other = input.is_floating_point()
                                 ? (wide * (noise() + 0.5)) + (wide.eq(0) * noise())
                                 : at::where(wide > 1, wide * noise(), wide);
    others.push_back(other.to(input.scalar_type()));
  }
  return others;
}

// But for the rounding of kernels that differ by the size of the batch.
bool are_alike(const TensorsByName& a, const TensorsByName& b) {
  return std::ranges::equal(a, b, [](const auto& first, const auto& second) {
    if (first.second.sizes() != second.second.sizes()) return false;
    if (!first.second.is_floating_point() || first.second.numel() == 0)
      return first.second.equal(second.second);
    const at::Tensor x = first.second.to(at::kDouble);
    const double share = first.second.element_size() < 4 ? 2e-2 : 1e-4;
    return x.allclose(
        second.second.to(at::kDouble), share,
        share * x.nan_to_num(0, 0, 0).abs().clamp_max(1).mean().template item<double>(),
        /*equal_nan=*/true);
  });
}

}  // namespace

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
      model.batching = ServedModel::Batching::Off;
      throw StatusError(kModelFailed, "The output ", quote(name),
                        " has no row for each row of the inputs.");
    }
    int64_t start = 0;
    for (size_t i = 0; i < requests.size(); start += requests[i++][0].size(0))
      results[i].emplace_back(name, output.narrow(0, start, requests[i][0].size(0)));
  }
  return results;
}

void try_batching(ServedModel& model, const Tensors& inputs, int runner) {
  using enum ServedModel::Batching;
  auto due = model.next_trial.load();
  if (ServerClock::now() < due ||
      !model.next_trial.compare_exchange_strong(due, ServerClock::time_point::max()))
    return;
  const AtExit later([&] {
    model.next_trial = ServerClock::now() + std::chrono::seconds(1 << std::min(model.trials++, 14));
  });
  const auto decide = [&](bool is_on) {
    auto untried = Untried;
    model.batching.compare_exchange_strong(untried, is_on ? On : Off);
  };
  try {
    if (!model.is_row_wise && !model.looks_row_wise()) return decide(false);
    model.is_row_wise = true;
    const Tensors others = companion_of(inputs);
    const TensorsByName first = model.run(inputs, runner, 2);
    const TensorsByName second = model.run(others, runner, 2);
    // Equal rows could not show that they were mixed.
    if (are_alike(first, second)) return;
    const auto forwards = run_joined(model, {inputs, others}, runner);
    const auto backwards = run_joined(model, {others, inputs}, runner);
    decide(are_alike(first, forwards[0]) && are_alike(second, forwards[1]) &&
           are_alike(second, backwards[0]) && are_alike(first, backwards[1]));
  } catch (const WritesToItself&) {
    decide(false);
  } catch (const std::exception&) {
    // It did not take these inputs, or that many rows. Another request's may do.
    return;
  }
}

}  // namespace torchrig::detail
