#pragma once

#include <atomic>
#include <deque>
#include <span>

#include "torchrig/server/scheduling/binding.h"
#include "torchrig/server/scheduling/statistics.h"

namespace torchrig::detail {

/// A call was stopped before its first write to the model's own tensors.
struct WritesToItself : std::exception {};

/// The model's file is no longer the one that it was loaded from.
struct FileHasChanged : std::exception {};

/// The runner has lost its worker, and no standby is ready. Another may have one.
struct NoWorker : std::exception {};

/// The cure for a model that changes itself, and can have no sequences.
constexpr const char* kStateIsNotShared =
    "it changes itself, so one client's request would show in another's answer. Make its state an "
    "input and an output. If all clients are meant to share it, put \"shared_state\": true in the "
    "model's .json file, or set ServedSignature::shared_state.";

struct ServedMethod {
  std::string name;
  /// Why it cannot be called, if so.
  std::string problem;
  Binding binding;
  /// What clients get, as far as that is known.
  std::vector<ServedTensor> outputs;
  int64_t max_batch = 1;
  /// Why waiting requests are not joined, if that is known from the start.
  std::string why_not_batched;
  std::atomic<bool> is_batched = false;
  /// If not 0, its requests can be in one call with those of other models that have this number.
  int64_t family = 0;
  /// For a variant that has no family.
  std::string why_not_mixed;
  /// By the places of the model's outputs, or -1. In such a call, they may come out wider.
  std::vector<int64_t> last_sizes;
  /// Whether it is known to change the model.
  std::atomic<bool> writes = false;
};

class ServedModel;

/// Adjacent rows of a batch that are for one model.
struct ModelRows {
  const ServedModel* model;
  int64_t rows;
};

/// One call of a model, for one request or a batch.
struct Invocation {
  const ServedMethod& method;
  const TensorsByName& inputs;
  /// A sequence's SequenceState::own. Null for a call that has none.
  const Tensors* own_state = nullptr;
  int runner = 0;
  size_t requests = 1;
  /// Empty unless the batch has rows for several models of one family.
  std::span<const ModelRows> models = {};
  /// Empty unless the rows are texts with padding, which is known not to matter.
  std::vector<int64_t> lengths = {};
};

/// Its tensors are on the CPU.
struct Outcome {
  TensorsByName outputs;
  Tensors own_state = {};
  /// Without loading and waiting for weights, where that is known.
  ServerClock::duration time = {};
};

/// One version of a model, ready to be called. Runners are numbered from 0.
class ServedModel : Immovable {
 public:
  /// What a request with a sequence_id gets.
  enum class Sequencing : uint8_t { Ignored, Kept, Refused };

  virtual ~ServedModel() = default;

  /// An empty name is the main one's. Throws a StatusError unless it can be called.
  ServedMethod& method(const std::string& name);

  bool needs_sequence(const ServedMethod& method) const {
    return method.binding.has_state() || (method.writes && can_keep_writes);
  }

  /// Throws a StatusError for arranged inputs that the model does not take.
  virtual void check(const ServedMethod& /*method*/, const TensorsByName& /*inputs*/) const {}
  /// Throws a StatusError, one of the three above, or what the model threw.
  virtual Outcome run(const Invocation& call) = 0;
  /// Why it takes no requests now, if so.
  virtual std::string obstacle() const { return {}; }
  virtual ResidencyStatistics residency() const { return {}; }

  std::string platform;
  /// The same for each loading of the same files.
  std::string identity;
  std::deque<ServedMethod> methods;
  std::string main_method = "forward";
  Sequencing sequencing = Sequencing::Refused;
  ServerClock::duration sequence_idle_time = {};
  /// Whether a sequence may have a copy of what the model writes to, and whether one needs it.
  bool can_keep_writes = false;
  std::atomic<bool> has_own_state = false;
  /// Whether all clients share what it writes. Such a model stays with the runner in `affinity`.
  bool shares_state = false;
  std::atomic<int> affinity = -1;
  /// Whether it runs on one runner at a time, which may be any.
  bool is_exclusive = false;
  /// For a variant, the name of its base.
  std::string base_name;
  std::atomic<bool> has_variants = false;
  /// Null unless its main method takes text.
  std::shared_ptr<const TextModel> text;
};

/// Where runners get their models. Any thread may call it.
class Catalog {
 public:
  struct Found {
    /// Throws a StatusError if there is no model.
    ServedModel& ready() const;

    std::shared_ptr<Tally> tally;
    /// Null if it cannot be served, and then `problem` says why.
    std::shared_ptr<ServedModel> model;
    std::string problem;
  };

  virtual ~Catalog() = default;

  /// An empty `version` means the one that takes traffic. Both throw a StatusError if there is
  /// none.
  virtual Found find(const std::string& name, const std::string& version) = 0;
  /// Loads nothing.
  virtual std::shared_ptr<Tally> tally_of(const std::string& name, const std::string& version) = 0;
  /// The name of its base, as far as that is known without loading it. Empty if it is no variant.
  virtual std::string base_of(const std::string& name, const std::string& version) = 0;
};

}  // namespace torchrig::detail
