#pragma once

#include <memory>
#include <vector>

#include "torchrig/exported/model.h"

namespace torchrig::detail {

/// The model of these programs. Without ExportedOptions::load_weights, files that differ only in
/// the values of their weights share their graphs, constants and compiled programs, for as long as
/// any of their models lives. Any thread may call it.
std::shared_ptr<ExportedModel> read_model(const std::vector<NamedProgram>& programs, bool is_folder,
                                          const ExportedOptions& options);

}  // namespace torchrig::detail
