#pragma once

#include <memory>
#include <optional>

#include "torchrig/core/scope.h"
#include "torchrig/server/scheduling/status.h"
#include "torchrig/server/scheduling/tensors.h"

namespace torchrig::detail {

/// The way back to a request's client, in any protocol. A request ends with one succeed() or
/// fail(). Each call is quick, so that a runner can go on to its next batch.
class Responder : Immovable {
 public:
  virtual ~Responder() = default;

  /// Whether its time is up, or its client has left.
  virtual bool is_given_up() const = 0;
  /// Ends its wait in the queue. False if it was given up.
  virtual bool start() = 0;
  /// Throws a StatusError if outputs of these sizes could never be sent.
  virtual void require_room(const TensorsByName& /*outputs*/) const {}
  /// Throws a StatusError unless these can be sent. If it returns, no deadline can refuse them.
  virtual void accept(const TensorsByName& outputs) = 0;
  virtual void succeed(const std::string& version, TensorsByName outputs) = 0;
  virtual void fail(const StatusError& error) = 0;
};

struct SequenceStep {
  std::string id;
  bool starts = false;
  bool ends = false;
};

/// What a sequence keeps between its steps. It is in the front's host memory, so no eviction and no
/// lost worker touches it, and a step replaces it whole or not at all.
struct SequenceState {
  int64_t bytes() const;

  /// The model that it began on.
  std::string version;
  std::string identity;
  ServerClock::duration idle_time = {};
  /// By the names of their inputs.
  TensorsByName pairs = {};
  /// What the model writes to itself, in its backend's form. Empty for the values in its file.
  Tensors own = {};
};

struct TextModel;

/// Some of the texts of a client's request, which is answered and counted elsewhere.
struct TextPart {
  /// Of the model that they were tokenized for. With any other, the part fails as a Conflict.
  std::string identity;
  /// Whether earlier parts were taken, so that the limit of the queue does not count this one.
  bool goes_on = false;
  std::shared_ptr<const TextModel> model = {};
  /// The tokens of each row, without its padding.
  std::vector<int64_t> lengths = {};
};

struct Request {
  /// Among one model's requests, lower numbers go first.
  static constexpr uint64_t kUsualPriority = 2;

  std::string model;
  /// Empty for the newest, and for the model's main method.
  std::string version = {};
  std::string method = {};
  /// One tensor of bytes with no name stands for the model's only input.
  TensorsByName inputs = {};
  std::optional<SequenceStep> step = {};
  uint64_t priority = kUsualPriority;
  ServerClock::time_point arrival = {};
  std::shared_ptr<Responder> responder = {};

  /// The scheduler sets this when it is the step's turn. Null if the sequence is not live.
  std::shared_ptr<const SequenceState> state = {};
  /// If not negative, the only runner that may take it.
  int runner = -1;
  int retries = 0;
  bool runs_alone = false;
  std::optional<TextPart> part = {};
};

inline int64_t SequenceState::bytes() const {
  int64_t total = count_bytes(pairs);
  for (const at::Tensor& tensor : own) total += static_cast<int64_t>(tensor.nbytes());
  return total;
}

/// For a request that was given up.
inline StatusError given_up() {
  return StatusError(Status::Unavailable,
                     "The request was dropped: its deadline has passed, or its client has left.");
}

}  // namespace torchrig::detail
