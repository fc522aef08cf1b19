#pragma once

#include <thread>

#include "torchrig/pool/pool_entry.h"
#include "torchrig/server/exchange.h"
#include "torchrig/server/program_file.h"
#include "torchrig/server/shared_arena.h"

namespace torchrig::detail {

struct WorkerSetup {
  /// What runs run_worker().
  std::vector<std::string> command;
  std::vector<std::string> libraries;
  int threads;
  /// A worker that takes longer over a call is ended.
  std::chrono::milliseconds timeout;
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
  enum class Cause : uint8_t { BeforeTheCall, Killed, Crashed, Hung };
  WorkerLost(Cause why, int by_signal) : cause(why), signal(by_signal) {}

  Cause cause;
  int signal;
};

/// The front's end of one worker. One thread at a time may give it work. The worker ends with the
/// thread that made it.
class WorkerProcess : Immovable {
 public:
  /// Returns once it is warm. `on_death` is called on another thread.
  WorkerProcess(const WorkerSetup& setup, std::function<void()> on_death);
  ~WorkerProcess();

  bool is_alive() const { return is_alive_; }
  /// Any thread may call this.
  void kill();

  bool has(const RemoteModel& model) const {
    const auto found = loaded_.find(model.id);
    return found != loaded_.end() && !found->second.expired();
  }
  /// These throw WorkerLost, or as ServedModel::run().
  void load(const std::shared_ptr<const RemoteModel>& model);
  TensorsByName run(const std::shared_ptr<const RemoteModel>& model, const Tensors& inputs,
                    bool may_write);

 private:
  void start(const std::vector<int>& descriptors);
  void watch(const std::function<void()>& on_death);
  TensorsByName run_in_pool(const RemoteModel& model, const Tensors& inputs, bool may_write,
                            Pipeline* pipeline);
  Message await(ServerClock::time_point deadline);
  void throw_unless_done(Message reply);

  const WorkerSetup& setup_;
  std::unique_ptr<Exchange> exchange_;
  pid_t pid_ = 0;
  std::atomic<bool> is_alive_ = true;
  std::map<int64_t, std::weak_ptr<const RemoteModel>> loaded_;
  std::jthread watcher_;
};

}  // namespace torchrig::detail
