#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include "torchrig/comm/communicator.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Means over batches and ranks, weighted by the number of samples.
class Metrics {
 public:
  /// Over the world, or over these ranks.
  Metrics() = default;
  explicit Metrics(Communicator ranks) : ranks_(std::move(ranks)) {}

  /// Adds a batch of `samples` whose mean is `value`.
  void add(const std::string& name, double value, int64_t samples = 1);
  /// The same, without waiting for the tensor's device.
  void add(const std::string& name, const at::Tensor& value, int64_t samples = 1);

  /// The means since the last call, the same on all ranks. Collective. A rank may lack any name.
  std::map<std::string, double> reduce();

 private:
  struct Total {
    at::Tensor sum;
    int64_t samples = 0;
  };
  std::map<std::string, Total> totals_;
  std::optional<Communicator> ranks_;
};

/// Writes scalars, on rank zero of the world or of `ranks`, to a new TensorBoard event file in a
/// folder.
class EventLog {
 public:
  /// With a `first_step`, TensorBoard drops what earlier files in the folder have from that step
  /// on. After a resume, pass the first step that will be logged again.
  explicit EventLog(const std::filesystem::path& folder, std::optional<int64_t> first_step = {},
                    const std::optional<Communicator>& ranks = {});

  void add(const std::string& name, double value, int64_t step);
  void add(const std::map<std::string, double>& values, int64_t step);

 private:
  void write_event(int64_t step, const std::string& fields);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace torchrig
#pragma GCC visibility pop
