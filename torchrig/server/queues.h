#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <stop_token>

#include "torchrig/server/protocol.h"

namespace torchrig::detail {

/// A request for inference, on its way to a runner.
struct Inference {
  /// The model's name, and its version if the request has one.
  using Key = std::pair<std::string, std::string>;

  /// A client that shuts only its own side, as `nc` does, still gets a prompt answer.
  bool is_given_up() const {
    return call->is_overdue || (call->client_has_left &&
                                ServerClock::now() - call->arrival > std::chrono::milliseconds(20));
  }

  Key key;
  std::shared_ptr<HttpCall> call;
  InferRequest request;
  int retries = 0;
};

/// The requests that wait, by model. Models take turns. Any thread may call it.
class Queues : Immovable {
 public:
  explicit Queues(int most_for_a_model) : most_(most_for_a_model) {}

  /// Returns those that it refuses: this one if the queue is full, or those that were given up.
  std::vector<Inference> add(Inference inference);
  /// Puts requests first again. With a `runner` of 0 or more, only that one gets the model's next.
  void put_back(std::vector<Inference> inferences, int runner);

  /// Waits for the first request of the model whose turn it is.
  std::optional<Inference> take(int runner, const std::stop_token& stop);
  /// Takes each request of that model that `wanted` chooses.
  void take_more(const Inference::Key& key, const std::function<bool(const Inference&)>& wanted,
                 std::vector<Inference>& taken);

 private:
  struct Queue {
    Inference::Key key;
    std::list<Inference> waiting = {};
    int runner = -1;
  };

  Queue& queue_for(const Inference::Key& key);
  void drop_if_empty(std::list<Queue>::iterator queue);

  size_t most_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  /// Those that have requests, in the order of their turns.
  std::list<Queue> turns_;
  std::map<Inference::Key, std::list<Queue>::iterator> by_key_;
};

}  // namespace torchrig::detail
