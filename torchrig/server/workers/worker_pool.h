#pragma once

#include "torchrig/server/scheduling/log.h"
#include "torchrig/server/workers/worker_process.h"

namespace torchrig::detail {

/// A worker for each runner, and one more that stands by with the recent models loaded. A thread of
/// its own starts, warms and buries them. Any thread may call it.
class WorkerPool : Immovable {
 public:
  /// Returns once all are warm.
  WorkerPool(WorkerSetup setup, int count, const Log& log);
  ~WorkerPool() { stop(); }

  /// Throws NoWorker if there is none just now.
  std::shared_ptr<WorkerProcess> worker_of(int runner);
  void wait_for_worker(int runner, const std::stop_token& stop);
  /// Has the standby load a model that has just run well, and make that call once if it is not
  /// null, and its inputs are few.
  void remember(const std::shared_ptr<const RemoteModel>& model, const Invocation* call);
  /// Those that are alive, the standby too.
  std::vector<std::shared_ptr<WorkerProcess>> living();
  /// Ends all workers.
  void stop();

  int64_t restarts() const { return restarts_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Remembered {
    std::weak_ptr<const RemoteModel> model;
    std::optional<message::Run> warm_up;
  };

  void keep(const std::stop_token& stop);
  bool work_once(Lock& lock);
  void start_standby(Lock& lock);
  bool warm_standby(Lock& lock);
  void replace_the_dead();

  const WorkerSetup setup_;
  const Log& log_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::shared_ptr<WorkerProcess>> workers_;
  std::shared_ptr<WorkerProcess> standby_;
  bool is_warming_ = false;
  std::vector<std::shared_ptr<WorkerProcess>> dead_;
  /// The latest last.
  std::deque<Remembered> recent_;
  /// Until then, the cores are left to the requests that were waiting.
  ServerClock::time_point quiet_until_;
  std::string problem_;
  bool has_started_ = false;
  std::atomic<int64_t> restarts_ = 0;
  std::jthread keeper_;
};

}  // namespace torchrig::detail
