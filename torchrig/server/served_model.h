#pragma once

#include "torchrig/server/protocol.h"

namespace torchrig::detail {

using Tensors = std::vector<at::Tensor>;

/// A call was stopped before its first write to the model's own tensors.
struct WritesToItself : std::exception {};

/// The model's file is no longer the one that it was loaded from.
struct FileHasChanged : std::exception {};

/// The runner has lost its worker, and no standby is ready. Another may have one.
struct NoWorker : std::exception {};

/// One version of a model, ready to be called. Runners are numbered from 0.
class ServedModel : Immovable {
 public:
  virtual ~ServedModel() = default;

  /// The request's inputs in the signature's order. Throws a StatusError unless they fit.
  Tensors arrange(const TensorsByName& given) const;

  /// Gives tensors on the CPU. `requests` is how many were joined. Throws a StatusError or one of
  /// the above.
  virtual TensorsByName run(const Tensors& inputs, int runner, size_t requests) = 0;

  /// Why it takes no requests now, if so.
  virtual std::string obstacle() const { return {}; }
  virtual PoolStats pool_stats() const { return {}; }
  virtual int64_t workers_lost() const { return 0; }

  std::string platform;
  ServedSignature signature;
  /// If not, only the names of the inputs are known.
  bool has_types = true;

  /// Whether waiting requests are joined.
  std::atomic<bool> is_batched = false;
  /// Whether only one runner may run it, and which, once that is settled.
  std::atomic<bool> needs_affinity = false;
  std::atomic<int> affinity = -1;
  /// If not, the affinity lasts only for one BatchRun.
  bool keeps_affinity = true;

 protected:
  /// What the signature cannot say.
  virtual void check(const Tensors& /*inputs*/) const {}
};

/// Why a model that changes itself is not served, and the cure.
constexpr const char* kStateIsNotShared =
    "it changes itself, so one client's request would show in another's answer. Make its state an "
    "input and an output. If all clients are meant to share it, put \"shared_state\": true in the "
    "model's .json file, or set ServedSignature::shared_state.";

/// Throws Error unless the protocol can carry it, and its names differ.
void require_servable(const ServedSignature& signature);

/// The tensors and numbers in a result, on the CPU: "output", "output.0", or a dict's keys.
TensorsByName outputs_in(const c10::IValue& result);

/// Gives the outputs the signature's names. Throws a StatusError if they are not what that says.
TensorsByName named_as(const std::vector<ServedTensor>& signature, TensorsByName outputs);

/// For what a model threw. An index or a value that is out of range is the client's fault.
StatusError status_error_for(const std::exception& error);

}  // namespace torchrig::detail
