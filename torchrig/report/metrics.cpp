#include "torchrig/report/metrics.h"

#include <ATen/ATen.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/text.h"

namespace torchrig {

void Metrics::add(const std::string& name, double value, int64_t samples) {
  add(name, at::scalar_tensor(value, at::kDouble), samples);
}

void Metrics::add(const std::string& name, const at::Tensor& value, int64_t samples) {
  if (!value.defined() || value.numel() != 1 || samples < 0) {
    detail::fail("The metric ", detail::quote(name),
                 " needs one value, the batch's mean, and a count of 0 or more.");
  }
  if (samples == 0) return;  // The mean of an empty batch is NaN.
  Total& total = totals_[name];
  const at::Tensor term = value.detach().to(at::kDouble).reshape({}) * samples;
  total.sum = total.sum.defined() ? total.sum + term : term;
  total.samples += samples;
}

std::map<std::string, double> Metrics::reduce() {
  // Each entry is these three numbers, and then the name.
  struct Header {
    double sum;
    double samples;
    size_t name_size;
  };
  std::string own;
  for (const auto& [name, total] : std::exchange(totals_, {})) {
    const Header header{total.sum.item<double>(), static_cast<double>(total.samples), name.size()};
    own.append(reinterpret_cast<const char*>(&header), sizeof header).append(name);
  }
  const auto team = detail::team_or_world(ranks_, "Metrics::reduce");
  std::map<std::string, double> means;
  std::map<std::string, double> counts;
  for (const std::string& text :
       team ? team->gather_text("Metrics::reduce", own) : std::vector{own}) {
    for (size_t at = 0; at < text.size();) {
      Header header{};
      at += text.copy(reinterpret_cast<char*>(&header), sizeof header, at);
      const std::string name = text.substr(at, header.name_size);
      at += name.size();
      means[name] += header.sum;
      counts[name] += header.samples;
    }
  }
  for (auto& [name, mean] : means) mean /= counts[name];
  return means;
}

}  // namespace torchrig
