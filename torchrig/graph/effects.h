#pragma once

#include "torchrig/graph/graph.h"

// What a program does with its inputs. Each is named by its place among them.
namespace torchrig::detail {

/// For each input, whether the program may write to it.
std::vector<bool> written_inputs(const Graph& graph, const Values& values);

/// The inputs that it reads, in the order of their first use.
std::vector<size_t> order_of_use(const Graph& graph);

/// Whether inputs with other strides than the recorded ones may change its results, or fail.
bool depends_on_strides(const Graph& graph, const Values& values);

}  // namespace torchrig::detail
