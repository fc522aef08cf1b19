#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>

#include "torchrig/server/scheduling/sequences.h"

namespace torchrig::detail {

struct SchedulerOptions {
  /// Requests that may wait for one model.
  int max_queue = 256;
  int64_t max_state_bytes = int64_t{1} << 30;
  /// What one call may take. Batches are sized to stay well below it.
  ServerClock::duration call_limit = std::chrono::seconds(15);
  std::function<ServerClock::time_point()> now = ServerClock::now;
};

/// Decides which requests run next, and together. It knows no model, protocol or process, and any
/// thread may call it.
///
/// Note [Fairness]
/// Models share the runners by time, by start-time fair queueing. Each has a virtual time, which
/// grows by what its turns take, and the model with the least goes next. One that was idle starts
/// from the virtual time of the latest turn, so it saves up nothing, and waits for one turn at
/// most. A turn cannot be interrupted, so batches are kept short, and shorter while a quick model
/// is in use. A request's priority counts only within its model, since clients choose it.
///
/// A base and its variants are a family. Each has its own queue and virtual time, but a turn of one
/// takes along the requests of the others, and its time is divided among them by their rows.
class Scheduler : Immovable {
 public:
  /// One runner's use of one model, which starts with this request.
  struct Turn {
    Request first;
    std::string model;
    ServerClock::time_point start;
    Seconds charged;
    /// The rows of each model, if it has taken along the requests of others.
    std::vector<std::pair<std::string, int64_t>> rows = {};
  };

  /// A model that has requests waiting.
  struct Waiting {
    std::string model;
    std::string version;
    /// Whether one that asks for this version could join the batch.
    bool can_join = false;
    int64_t most_rows = 0;
  };

  struct Load {
    int64_t waiting = 0;
    Sequences::Usage sequences = {};
  };

  explicit Scheduler(SchedulerOptions options)
      : options_(std::move(options)), sequences_(options_.max_state_bytes) {}

  /// Returns those that it refuses: this one if the queue is full, or some that were given up.
  std::vector<std::pair<Request, StatusError>> add(Request request);
  /// Puts a request that was taken first again.
  void put_back(Request request);

  /// Waits for a turn. With a stop requested, it gives one only if there is one already.
  std::optional<Turn> take(int runner, const std::stop_token& stop);
  /// Adds the waiting requests that can join the batch's first, as far as the model's measured time
  /// allows. A model that is not yet measured runs one request.
  void fill(std::vector<Request>& batch, int64_t most_rows);
  /// The other models whose turns come next.
  std::vector<Waiting> waiting_beside(const Request& first) const;
  /// From now on, the two have one measured time, and neither keeps the other's batches short.
  void join_family(const std::string& variant, const std::string& base);
  /// As fill(), after it, with the requests of these models.
  void take_along(Turn& turn, std::vector<Request>& batch, int64_t most_rows,
                  std::span<const Waiting> others);
  void record_call(std::span<const Request* const> batch, ServerClock::duration time);
  /// From now on, the model has one turn at a time.
  void keep_to_one_runner(const std::string& model);
  void end(const Turn& turn);

  /// As in Sequences. Each step that was taken ends with advance() or fail_step().
  void make_room(const Request& step, int64_t state_bytes);
  void advance(const Request& step, std::shared_ptr<const SequenceState> state);
  void fail_step(const Request& step, Status status);

  /// Ends idle sequences, and forgets idle models. Adding requests does this too.
  void tidy();
  std::map<std::string, Load> loads() const;

 private:
  struct Cost {
    Seconds for_element;
    Seconds for_request;
    /// Of all its calls so far.
    Seconds shortest;
  };
  struct Model;
  using Turns = std::multimap<Seconds, Model*>;

  struct Model {
    /// By priority, and then by arrival.
    std::list<Request> ready;
    /// With the steps that wait for an earlier one.
    int64_t waiting = 0;
    int running = 0;
    bool has_one_runner = false;
    Seconds virtual_time = {};
    Seconds last_turn = {};
    ServerClock::time_point last_use;
    /// Of the latest call, by method. The models of a family have the same.
    std::shared_ptr<std::map<std::string, Cost>> costs =
        std::make_shared<std::map<std::string, Cost>>();
    std::optional<Turns::iterator> place;
  };

  void make_ready(std::optional<Request> request);
  void requeue(Model& model);
  void note_use(const Model& model);
  /// Returns how many rows it has added.
  int64_t add_requests(Model& model, const std::string& version, std::vector<Request>& batch,
                       int64_t most_rows);
  Seconds time_for_batch(const Model& model, const Cost& cost) const;
  void tidy_at(ServerClock::time_point now);

  const SchedulerOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::map<std::string, Model> models_;
  /// Those that have ready requests, by their virtual times.
  Turns turns_;
  Seconds virtual_now_ = {};
  int running_ = 0;
  /// The few that had requests last.
  std::vector<const Model*> recent_;
  Sequences sequences_;
  ServerClock::time_point next_tidying_;
};

}  // namespace torchrig::detail
