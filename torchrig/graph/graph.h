#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/graph/numbers.h"
#include "torchrig/graph/size.h"

// A program as it is run: operators and arguments resolved, and values numbered. The numbers are
// unique in the whole program, and a graph reads no value but its inputs and its own nodes'
// results.
namespace torchrig::detail {

using ValueId = uint32_t;

/// How to make one argument of a node.
struct Operand {
  enum class Kind : uint8_t {
    Constant,
    Value,
    AsTensor,  ///< A value that is a number, where the operator takes a tensor.
    AsNumber,  ///< The reverse.
    AsDouble,
    Device,  ///< The one that the module is on.
    List,
    ByMode,  ///< The first item while the node's layer is in training mode, and else the second.
  };

  static Operand of(c10::IValue constant) { return {.constant = std::move(constant)}; }
  static Operand reading(ValueId value) { return {.kind = Kind::Value, .value = value}; }

  bool reads_value() const { return kind >= Kind::Value && kind <= Kind::AsDouble; }
  bool is_none() const { return kind == Kind::Constant && constant.isNone(); }
  /// Whether it is a constant that Python would take for false, other than None.
  bool is_zero() const { return constant.isScalar() && !is_true(constant); }

  Kind kind = Kind::Constant;
  c10::IValue constant = {};
  ValueId value = 0;
  std::vector<Operand> items = {};
  c10::TypePtr item_type = nullptr;
};

/// Where one thing that a node returns goes. Without values it is dropped.
struct Result {
  std::vector<ValueId> values = {};
  bool is_list = false;
};

/// What Python's stack trace shows of a node.
struct Origin {
  /// Where a flag such as dropout's `train` came from.
  enum class Mode : uint8_t { Unknown, Layer, Literal, Default };
  /// Whether it is in the forward() of a torch.autograd.Function. Where export traces that under
  /// no_grad, it is certain.
  enum class Function : uint8_t { No, Likely, Certain };

  Mode mode = Mode::Unknown;
  Function function = Function::No;
  /// These may have been decomposed into other operators.
  bool is_of_instance_norm = false;
  bool is_of_dropout = false;
  /// Whether its line uses `.data`, which hides a write from autograd.
  bool uses_data = false;
};

struct Node;

struct Graph {
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<Operand> outputs;
  /// The places of the inputs that nothing reads.
  std::vector<size_t> unread = {};
};

struct Node {
  enum class Kind : uint8_t {
    Operator,    ///< One operand for each argument of its schema.
    Arithmetic,  ///< On numbers.
    WriteState,  ///< (weight or buffer, new value), outside autograd.
    WriteInput,  ///< (input, new value)
    Cond,        ///< (condition, inputs...), with a graph for true and one for false.
    While,       ///< (carried..., others...), with a graph for the condition and one for the body.
    GradMode,    ///< (enabled, inputs...). With None, it leaves the mode as it is.
    Autocast,    ///< (device, dtype, enabled, cache, inputs...)
    Recompute,   ///< (inputs...), of which the first `kept` are weights and constants.
    /// (C, S, C carried, S stepped through, others...). Its graph gives the carried, and what is
    /// stacked.
    Scan,
    /// (R, I, error, R results, I inputs, saved...). It gives the results, with a gradient for the
    /// inputs from its graph, which takes that of the results and the saved. With no graph,
    /// backward throws the error.
    Backward,
    Transform,  ///< (name, arguments...): a step into or out of vmap or jvp.
  };

  /// What the text form calls the kinds.
  static constexpr auto kKindNames = std::to_array<std::string_view>(
      {"", "", "write_state", "write_input", "cond", "while_loop", "grad_mode", "autocast",
       "recompute", "scan", "backward", "transform"});

  const c10::OperatorHandle& op() const { return *handle; }  // NOLINT(*-unchecked-optional-access)
  /// Whether it calls this operator, in any overload.
  bool calls(std::string_view name) const {
    return kind == Kind::Operator && op().schema().name() == name;
  }
  /// An operator's argument by its name, or null.
  Operand* argument(std::string_view name);
  const Operand* argument(std::string_view name) const {
    return const_cast<Node*>(this)->argument(name);
  }
  uint32_t layer() const { return layers.back(); }
  /// One of the numbers that the operands of a Scan or a Backward start with.
  size_t count(size_t index) const { return operands[index].constant.toInt(); }

  Kind kind = Kind::Operator;
  std::optional<c10::OperatorHandle> handle = {};
  const NumberFunction* function = nullptr;
  std::vector<Operand> operands = {};
  std::vector<Result> results = {};
  std::vector<Graph> graphs = {};
  size_t kept = 0;
  /// The modules that Python was in, from the root inwards.
  std::vector<uint32_t> layers = {0};
  /// If not 0, the number of the block that Python checkpointed it in.
  uint32_t checkpoint = 0;
  Origin origin = {};
  /// Whether it is a BatchNorm, whose Python function refuses one value for each channel.
  bool checks_rows = false;
  /// If set, the node does not run while its layer is in eval mode, and this is its first result.
  std::optional<Operand> in_eval = {};
  /// For a fused operator, the nodes that run in its place if it returns None. Beside their own
  /// results they read only its operands.
  std::vector<Node> replaced = {};
  /// The values that nothing needs after it.
  std::vector<ValueId> last_uses = {};
};

/// What a value was at export. Autocast and move_to() change floating dtypes, and other devices'
/// kernels give other strides.
struct ValueInfo {
  bool is_typed() const { return dtype != at::ScalarType::Undefined; }

  /// For people. It may be empty, or another value's too.
  std::string name = {};
  bool is_tensor = false;
  /// For a number kLong, kDouble or kBool. Undefined if nothing is known of it.
  at::ScalarType dtype = at::ScalarType::Undefined;
  /// A number has one entry, with its value.
  Shape sizes = {};
  /// Empty if it is sparse.
  Shape strides = {};
  /// A weight, a buffer or a constant: it outlives a call.
  bool outlives_call = false;
};

/// By ValueId.
using Values = std::vector<ValueInfo>;

/// A node for an operator, with the defaults of its schema. What has no default is None.
Node operator_node(const c10::OperatorHandle& op);

/// Makes an operand what a schema's argument of this type takes, as Python's parser of arguments
/// would. `length` is that of a list like `int[2]`. False if it cannot be.
bool fit_to_type(Operand& operand, const c10::TypePtr& type, size_t length, const Values& values);

/// Calls `visit` with each operand that reads a value, in lists too.
template <typename OperandType, typename Visit>
void for_each_read(OperandType& operand, const Visit& visit) {
  if (operand.reads_value()) visit(operand);
  for (auto& item : operand.items) for_each_read(item, visit);
}

/// The values that a node reads, with repeats, and those that it makes.
std::vector<ValueId> reads_of(const Operand& operand);
std::vector<ValueId> reads_of(const Node& node);
std::vector<ValueId> reads_of(const std::vector<Operand>& operands);
std::vector<ValueId> results_of(const Node& node);

/// Has the readers of some values read others.
class Renaming {
 public:
  /// Does nothing unless both are single values.
  void add(const Result& old, const Operand& replacement);
  void apply(std::vector<Operand>& operands) const;
  void apply(Node& node) const;

 private:
  void apply(Operand& operand) const;

  std::unordered_map<ValueId, ValueId> replacements_;
};

/// The graph, and all that are inside it, outer ones first.
template <typename GraphType>
std::vector<GraphType*> graphs_in(GraphType& graph) {
  std::vector<GraphType*> all{&graph};
  for (size_t i = 0; i < all.size(); ++i) {
    for (auto& node : all[i]->nodes) {
      for (GraphType& inner : node.graphs) all.push_back(&inner);
    }
  }
  return all;
}

/// For each value, how often the graph and those inside it read it.
std::vector<uint32_t> count_reads(const Graph& graph, size_t value_count);

}  // namespace torchrig::detail
