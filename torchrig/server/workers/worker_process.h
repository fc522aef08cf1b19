#pragma once

#include <thread>

#include "torchrig/pool/pool_entry.h"
#include "torchrig/server/workers/exchange.h"
#include "torchrig/server/workers/shared_arena.h"

namespace torchrig::detail {

struct WorkerSetup {
  /// What runs run_worker().
  std::vector<std::string> command;
  std::vector<std::string> libraries;
  int threads;
  /// A worker that takes longer over a call, without its waits for weights, is ended.
  std::chrono::milliseconds timeout;
  int64_t most_output_bytes;
  ArenaHandle arena;
};

/// What workers need of a model.
struct RemoteModel {
  int64_t id;
  ProgramFile file;
  /// Null for native code, which has its weights in it.
  std::shared_ptr<PoolEntry> entry;
};

struct WorkerLost : std::exception {
  enum class Cause : uint8_t { BeforeTheCall, Loading, Killed, Crashed, Hung };
  WorkerLost(Cause why, int by_signal) : cause(why), signal(by_signal) {}

  Cause cause;
  int signal;
};

/// The front's end of one worker. Threads that give it work take turns. The worker ends with the
/// thread that made it, and when it is found stopped.
class WorkerProcess : Immovable {
 public:
  /// Returns once it is warm. `on_death` is called on another thread.
  WorkerProcess(const WorkerSetup& setup, std::function<void()> on_death);
  ~WorkerProcess();

  pid_t pid() const { return pid_; }
  bool is_alive() const { return is_alive_; }
  void kill();

  /// These throw WorkerLost, or as ServedModel::run(). `order` needs only what the call is.
  void load(const std::shared_ptr<const RemoteModel>& model);
  Outcome run(const std::shared_ptr<const RemoteModel>& model, message::Run order,
              std::span<const VariantRows> variants = {});
  bool has(const RemoteModel& model) const;

 private:
  void start(const std::vector<int>& descriptors);
  bool stays_stopped();
  void watch(const std::function<void()>& on_death);
  Outcome run_in_pool(const RemoteModel& model, message::Run order, LocalWeights* arriving);
  message::Any await(ServerClock::time_point deadline, bool is_loading);

  const WorkerSetup& setup_;
  std::unique_ptr<Exchange> exchange_;
  pid_t pid_ = 0;
  std::atomic<bool> is_alive_ = true;
  int times_found_stopped_ = 0;
  std::recursive_mutex working_;
  mutable std::mutex listing_;
  std::map<int64_t, std::weak_ptr<const RemoteModel>> loaded_;
  std::jthread watcher_;
};

}  // namespace torchrig::detail
