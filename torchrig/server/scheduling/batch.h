#pragma once

#include <span>
#include <vector>

#include "torchrig/server/scheduling/request.h"
#include "torchrig/server/scheduling/served_model.h"

// Joining the inputs of requests, and cutting the outputs apart again.
namespace torchrig::detail {

/// One method of one version of a model, which stays while this does.
struct Callee {
  /// Throws a StatusError unless it can be called.
  Callee(Catalog::Found given, const std::string& method_name)
      : found(std::move(given)), model(found.ready()), method(model.method(method_name)) {}

  Catalog::Found found;
  ServedModel& model;
  ServedMethod& method;
};

/// A request that is ready to run.
struct PreparedRequest {
  Request request;
  const Callee* callee;
  TensorsByName inputs = {};
  bool keeps_sequence = false;
  bool has_own_state = false;
};

/// The requests of one callee are adjacent.
using Batch = std::span<PreparedRequest>;

/// One for each callee.
std::vector<Batch> parts_of(Batch batch);
int64_t count_rows(Batch batch);
/// Texts are padded to the longest.
TensorsByName joined_inputs(Batch batch);

/// The real tokens of each row. Empty if there is no padding.
std::vector<int64_t> lengths_in(Batch batch);
/// Empty unless each output has a row for each row of the inputs.
std::vector<TensorsByName> split_outputs(TensorsByName outputs, Batch batch, int64_t rows);

}  // namespace torchrig::detail
