#include <iostream>

#include <ATen/ATen.h>

#include "cli/commands.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/exported/exported.h"
#include "torchrig/exported/quantized_file.h"
#include "torchrig/io/tensor_file.h"
#include "torchrig/module/evaluation.h"

namespace torchrig::cli {
namespace {

// The floating outputs for the samples, by name.
NamedTensors outputs_for_samples(const std::string& path, const QuantizeOptions& options) {
  const Exported net = load_exported(path);
  const Evaluation scope(net);
  const ExportedMethod method = net->method(options.method);
  const NamedTensors samples = load_tensors(options.inputs);
  const bool has_one = samples.size() == 1 && method.inputs().size() == 1;
  detail::FlatInputs flat;
  for (const ExportedValue& input : method.inputs()) {
    const at::Tensor* sample = has_one ? &samples[0].value() : samples.find(input.name);
    if (!input.fixed && sample == nullptr) {
      detail::fail_on(options.inputs, "it has no tensor ", detail::quote(input.name),
                      ". Name the samples as the program's inputs:\n", method.signature());
    }
    flat.values.push_back(input.fixed       ? *input.fixed
                          : input.is_tensor ? c10::IValue(sample->clone())
                                            : sample->item());
  }
  const c10::IValue results = method(std::move(flat));
  NamedTensors outputs;
  for (size_t i = 0; i < method.outputs().size(); ++i) {
    const c10::IValue& result = results.toTupleRef().elements()[i];
    if (result.isTensor() && result.toTensor().is_floating_point() && result.toTensor().numel() > 0)
      outputs.insert(method.outputs()[i].name, at::atleast_1d(result.toTensor()).to(at::kDouble));
  }
  return outputs;
}

void print_error(const std::string& name, const at::Tensor& exact, const at::Tensor& found) {
  std::cout << detail::escape(name) << ": ";
  if (exact.sizes() != found.sizes()) {
    std::cout << "its shape has changed from " << exact.sizes() << " to " << found.sizes() << '\n';
    return;
  }
  const at::Tensor gap = (found - exact).masked_fill(found == exact, 0);
  const at::Tensor cosines =
      at::cosine_similarity(exact, found, -1, 1e-300).masked_fill((found == exact).all(-1), 1);
  std::cout << "largest error " << gap.abs().max().item<double>() << ", relative error "
            << (gap.norm() / exact.nan_to_num(0, 0, 0).norm().clamp_min(1e-300)).item<double>()
            << ", least cosine of a row " << cosines.min().item<double>() << '\n';
}

}  // namespace

int quantize(const std::string& from, const std::string& to, const QuantizeOptions& options) {
  const NamedTensors exact =
      options.inputs.empty() ? NamedTensors() : outputs_for_samples(from, options);
  const auto [weights, before, after] =
      detail::quantize_programs(from, to, options.dtype == "int8" ? at::kChar : at::kBFloat16);
  std::cout << weights << (weights == 1 ? " weight" : " weights") << " in " << options.dtype << ": "
            << detail::format_bytes(after) << " for " << detail::format_bytes(before) << '\n';
  if (options.inputs.empty()) return 0;
  const NamedTensors found = outputs_for_samples(to, options);
  for (const auto& item : exact) print_error(item.key(), *item, found[item.key()]);
  return 0;
}

}  // namespace torchrig::cli
