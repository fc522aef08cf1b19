#pragma once

#include "torchrig/server/served_model.h"

namespace torchrig::detail {

/// The first size that all of a request's inputs have, or 0 if they have none in common.
int64_t rows_of(const TensorsByName& inputs);

/// Whether two requests differ in nothing but their rows.
bool can_join(const TensorsByName& a, const TensorsByName& b);

/// Runs requests as one, and gives each its rows of the outputs. Throws as ServedModel::run().
std::vector<TensorsByName> run_joined(ServedModel& model, const std::vector<Tensors>& requests,
                                      int runner);

}  // namespace torchrig::detail
