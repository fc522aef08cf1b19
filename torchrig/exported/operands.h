#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/io/pt2_archive.h"

// The archive's arguments, such as {"as_int": 3} or {"as_tensor": {"name": "x"}}.
namespace torchrig::detail {

/// Whether an entry of the graph's signature is the user's input or output.
bool is_users(const Json& spec);

/// The name of the one value that an argument refers to. Null for a constant and for a list.
const std::string* value_name(const Json& argument);

/// The items of a list, each as an argument. Empty for anything else.
std::optional<std::vector<Json>> list_items(const Json& argument);

/// From {"as_int": 3} or {"as_expr": ...}.
Size read_size(const Json& size);

/// The value of an argument that is neither a list nor a reference.
c10::IValue read_constant(const Json& argument, const Pt2Archive& archive);

}  // namespace torchrig::detail
