#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"

// Note [The text of a graph]
//   graph(%x: float32[s0, 4], %w: float32[2, 4] persistent) {
//     %y: float32[s0, 2] = aten::linear(%x, %w) in "fc"
//     %z: float32[s0, 2] = aten::dropout(%y, 0.5, True) in_eval %y in "drop"
//     %n: int(s0) = aten::sym_size.int(%x, 0)
//     %t: float32[2, s0]{1, 2} = aten::t(%z)
//     [%a: float32[1, s0]{1, 2}, %b: tensor] = aten::split.Tensor(%t, 1)
//     %c: tensor = grad_mode(False, %a) graph(%p: tensor) {
//       return %p
//     }
//     return %c, %n
//   }
// Strides stand in braces unless they are contiguous, and defaults at the end of a call are left
// out.
// `_` is a result that is dropped, `device` the module's, and `by_mode(A, B)` is A in training
// mode. Each graph has names of its own. The form is for people and tests, and is never stored.
namespace torchrig::detail {

std::string print_graph(const Graph& graph, const Values& values, const Layers& layers);

struct ParsedGraph {
  Graph graph;
  Values values;
  Layers layers;

  std::string text() const { return print_graph(graph, values, layers); }
};

/// Throws Error for text that is no graph, or whose graph verify() refuses.
ParsedGraph parse_graph(std::string_view text);

/// Throws Error unless each value is made once and before its use, and each node has the operands,
/// results and graphs that its kind takes. The interpreter and the analyses rely on that.
void verify(const Graph& graph, const Values& values);

/// An operator's name with its overload, a function's, or the kind's.
std::string name_of(const Node& node);
std::string constant_text(const c10::IValue& value);
/// The reverse of dtype_name().
std::optional<at::ScalarType> dtype_by_name(std::string_view name);

}  // namespace torchrig::detail
