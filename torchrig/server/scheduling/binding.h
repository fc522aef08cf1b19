#pragma once

#include "torchrig/server/scheduling/request.h"
#include "torchrig/server/scheduling/signature.h"

namespace torchrig::detail {

using ServedShape = std::vector<int64_t>;

struct InputPort {
  /// Who gives it: the client, the sequence's state, or the server as a flag or an id.
  enum class Source : uint8_t { Client, State, Start, End, Ready, SequenceId };

  /// For all but a client's, a first size of -1 is the request's rows. A state starts as zeros of
  /// this shape, with 0 for its other free sizes.
  ServedTensor served;
  /// The model's name for it.
  std::string target;
  Source source = Source::Client;
  bool has_type = true;
  bool is_optional = false;
  /// The model's shape, if that is not the client's. Free sizes go over in their order.
  std::optional<ServedShape> reshape = {};
  /// A flag's values for false and true.
  at::Tensor off_and_on = {};
};

struct OutputPort {
  ServedTensor served;
  /// Which of the model's outputs it is, unless one has its name.
  std::optional<size_t> place = {};
  bool has_type = true;
  bool is_shown = true;
  std::optional<ServedShape> reshape = {};
  /// If not empty, the state that it becomes.
  std::string state = {};
};

/// How the tensors that clients see, and a sequence's, meet those of one method of a model.
struct Binding {
  /// For a model whose own inputs and outputs are those of the signature, in that order.
  static Binding of(const ServedSignature& signature);

  /// The model's inputs. Throws a StatusError unless the request fits.
  TensorsByName arrange(const Request& request) const;
  /// The client's outputs. The others go into `pairs`. Throws a StatusError unless they fit.
  TensorsByName present(TensorsByName outputs, TensorsByName& pairs) const;

  std::vector<ServedTensor> client_inputs() const;
  /// Whether the dtypes and shapes of all inputs are known.
  bool has_types() const {
    return !takes_others && std::ranges::all_of(inputs, &InputPort::has_type);
  }
  /// Whether any input or output belongs to a sequence.
  bool has_state() const;

  std::vector<InputPort> inputs;
  std::vector<OutputPort> outputs;
  /// Whether inputs and outputs that have no port pass as they are.
  bool takes_others = false;
  bool shows_others = false;
  /// Whether the model must give just as many outputs as there are ports.
  bool counts_outputs = false;
  /// If not 0, all of a request's inputs have one first size, from 1 to this.
  int64_t max_batch_size = 0;
  /// For a request of several rows.
  int64_t most_state_bytes = 0;
};

/// Throws Error unless it can be served, and its names differ.
void require_servable(const ServedSignature& signature);

}  // namespace torchrig::detail
