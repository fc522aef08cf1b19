#include "torchrig/server/workers/worker_pool.h"

namespace torchrig::detail {

WorkerPool::WorkerPool(WorkerSetup setup, int count, const Log& log)
    : setup_(std::move(setup)), log_(log), workers_(count) {
  keeper_ = std::jthread([this](const std::stop_token& stop) { keep(stop); });
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return (standby_ && workers_.back()) || !problem_.empty(); });
  if (!problem_.empty()) throw Error(problem_);
  has_started_ = true;
}

void WorkerPool::stop() {
  keeper_.request_stop();
  if (keeper_.joinable()) keeper_.join();
}

void WorkerPool::replace_the_dead() {
  const auto bury_if_dead = [&](std::shared_ptr<WorkerProcess>& worker) {
    if (!worker || worker->is_alive()) return;
    log_.write(LogLevel::Warning, "worker_lost", "",
               concat("The worker ", worker->pid(), " has ended, and is replaced."));
    dead_.push_back(std::move(worker));
    ++restarts_;
    quiet_until_ = ServerClock::now() + std::chrono::milliseconds(100);
  };
  bury_if_dead(standby_);
  for (auto& worker : workers_) {
    bury_if_dead(worker);
    if (worker || !standby_ || is_warming_) continue;
    worker = std::move(standby_);
    changed_.notify_all();
  }
}

std::shared_ptr<WorkerProcess> WorkerPool::worker_of(int runner) {
  const Lock lock(mutex_);
  replace_the_dead();
  if (!workers_[runner]) throw NoWorker();
  return workers_[runner];
}

void WorkerPool::wait_for_worker(int runner, const std::stop_token& stop) {
  Lock lock(mutex_);
  changed_.wait(lock, stop, [&] {
    replace_the_dead();
    return workers_[runner] != nullptr;
  });
}

std::vector<std::shared_ptr<WorkerProcess>> WorkerPool::living() {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<WorkerProcess>> all = workers_;
  all.push_back(standby_);
  std::erase_if(all, [](const auto& worker) { return !worker || !worker->is_alive(); });
  return all;
}

void WorkerPool::remember(const std::shared_ptr<const RemoteModel>& model, const Invocation* call) {
  constexpr size_t kMostRemembered = 32;
  constexpr int64_t kFewBytes = 4096;
  std::optional<message::Run> warm_up;
  if (call != nullptr && count_bytes(call->inputs) <= kFewBytes)
    warm_up = {.method = call->method.name,
               .inputs = call->inputs,
               .has_own_state = call->own_state != nullptr};
  const Lock lock(mutex_);
  const size_t known = std::erase_if(recent_, [&](const Remembered& other) {
    return !other.model.owner_before(model) && !model.owner_before(other.model);
  });
  recent_.push_back({model, std::move(warm_up)});
  if (recent_.size() > kMostRemembered) recent_.pop_front();
  if (known == 0) changed_.notify_all();
}

void WorkerPool::start_standby(Lock& lock) {
  lock.unlock();
  std::shared_ptr<WorkerProcess> worker;
  std::string problem;
  try {
    worker = std::make_shared<WorkerProcess>(setup_, [this] {
      const Lock seen(mutex_);
      changed_.notify_all();
    });
  } catch (const std::exception& error) {
    problem = error.what();
  }
  lock.lock();
  standby_ = std::move(worker);
  if (std::exchange(problem_, problem) != problem && !problem.empty() && has_started_)
    log_.write(LogLevel::Error, "worker_failed", "", problem);
  if (!problem.empty()) quiet_until_ = ServerClock::now() + std::chrono::seconds(1);
}

// False if it has all the recent models.
bool WorkerPool::warm_standby(Lock& lock) {
  std::shared_ptr<const RemoteModel> model;
  const auto next = std::find_if(recent_.rbegin(), recent_.rend(), [&](const Remembered& each) {
    model = each.model.lock();
    return model && !standby_->has(*model);
  });
  if (next == recent_.rend()) return false;
  const std::optional<message::Run> warm_up = next->warm_up;
  const std::shared_ptr<WorkerProcess> standby = standby_;
  is_warming_ = true;
  lock.unlock();
  bool has_failed = false;
  try {
    standby->load(model);
    if (warm_up && model->entry && HandleCore(model->entry).is_resident())
      standby->run(model, *warm_up);
  } catch (const std::exception&) {
    // The model's next request meets the same fault, and reports it.
    has_failed = true;
  }
  lock.lock();
  is_warming_ = false;
  if (has_failed)
    std::erase_if(recent_, [&](const Remembered& other) { return other.model.lock() == model; });
  return true;
}

// False if there is nothing to do just now.
bool WorkerPool::work_once(Lock& lock) {
  replace_the_dead();
  const bool is_short = std::ranges::count(workers_, nullptr) > 0 && problem_.empty();
  if (!is_short && ServerClock::now() < quiet_until_) return false;
  if (!dead_.empty() && !is_short) {
    auto dead = std::exchange(dead_, {});
    lock.unlock();
    dead.clear();
    lock.lock();
  } else if (!standby_) {
    start_standby(lock);
  } else if (!warm_standby(lock)) {
    return false;
  }
  changed_.notify_all();
  return true;
}

void WorkerPool::keep(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    changed_.notify_all();
  });
  Lock lock(mutex_);
  while (!stop.stop_requested()) {
    if (work_once(lock)) continue;
    ServerClock::now() < quiet_until_
        ? static_cast<void>(changed_.wait_until(lock, quiet_until_))
        : static_cast<void>(changed_.wait_for(lock, std::chrono::seconds(1)));
  }
  std::vector<std::shared_ptr<WorkerProcess>> all = std::exchange(dead_, {});
  for (auto& worker : workers_) all.push_back(std::move(worker));
  all.push_back(std::move(standby_));
  lock.unlock();
  for (const auto& worker : all) {
    if (worker) worker->kill();
  }
}

}  // namespace torchrig::detail
