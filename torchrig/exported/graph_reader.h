#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"
#include "torchrig/io/pt2_archive.h"

namespace torchrig::detail {

/// Resolves a graph of the archive, and adds its values to `values`. Throws one error that names
/// all the operators that this process lacks. `home` is the device that the module was on.
Graph read_graph(const Json& graph, c10::Device home, const Pt2Archive& archive, Layers& layers,
                 Values& values);

}  // namespace torchrig::detail
