#include "torchrig/pool/training_task.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/private_random.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/pack_format.h"
#include "torchrig/pool/pool_entry.h"

namespace torchrig {

// Runs the steps on a thread of its own, and watches their operators so as to give way to requests.
// A step that has not yet written to a parameter can be unwound and redone; a later one is
// committed.
class TrainingTask::State : detail::Interceptor {
 public:
  State(std::shared_ptr<detail::Pool> pool, const ModuleView& module,
        std::function<void(int64_t)> step, const TrainingOptions& options,
        std::shared_ptr<void> loan)
      : pool_(std::move(pool)),
        loan_(std::move(loan)),
        tree_(module),
        step_(std::move(step)),
        options_(options) {
    const at::Device device = pool_->options.device;
    const at::Generator& of_cpu = at::detail::getDefaultCPUGenerator();
    random_ = {of_cpu.current_seed(), {of_cpu}, random_engine()};
    if (!device.is_cpu()) {
      random_.generators.push_back(at::globalContext().defaultGenerator(device));
      // On a stream of its own, a request does not queue behind the step's kernels.
      detail::order_after(detail::record_event(detail::current_stream(device)),
                          stream_.emplace(detail::new_stream(device)));
    }
    random_ = random_.clone();
    for (const auto& slot : tree_.slots) {
      if (slot.is_parameter && slot.tensor.has_storage())
        parameters_.insert(slot.tensor.storage().unsafeGetStorageImpl());
    }
    const std::scoped_lock lock(pool_->mutex);
    if (options.workspace_bytes < 0 || options.workspace_bytes > pool_->arena.capacity()) {
      detail::fail("TrainingOptions::workspace_bytes is ", options.workspace_bytes,
                   ", but the pool has ", pool_->arena.capacity(), '.');
    }
    if (std::exchange(pool_->workspace.has_task, true))
      detail::fail("This pool already has a training task. Stop that one first.");
    finished_ =
        std::async(debug_mode() ? std::launch::deferred : std::launch::async, [this] { train(); });
  }

  ~State() override {
    try {
      stop();
    } catch (const std::exception& error) {
      warn("A training task failed: " + detail::reason(error));
    } catch (...) {
      warn("A training task failed.");
    }
  }

  void wait() {
    if (finished_.valid()) finished_.get();
  }

  void stop() {
    {
      const std::scoped_lock lock(pool_->mutex);
      stopping_ = true;
      pool_->changed.notify_all();
    }
    wait();
  }

  int64_t steps_done() const { return done_; }

 private:
  void train() {
    device_of_caller_.apply_to_this_thread();
    const c10::OptionalStreamGuard on_stream(stream_);
    const detail::InsidePool inside;
    try {
      while (done_ < options_.steps && wait_for_room()) {
        if (try_step()) ++done_;
      }
    } catch (...) {
      wind_up();
      throw;
    }
    wind_up();
  }

  void wind_up() {
    {
      const std::scoped_lock lock(pool_->mutex);
      pool_->workspace.release();
      pool_->workspace.has_task = false;
    }
    // Afterwards the module may be used on any stream.
    if (stream_) stream_->synchronize();
    loan_.reset();
  }

  void drop_gradients() const {
    for (const auto& slot : tree_.slots) slot.tensor.mutable_grad().reset();
  }

  // False if the task is to stop.
  bool wait_for_room() {
    detail::PoolLock lock(pool_->mutex);
    while (!stopping_) {
      if (pool_->workspace.is_wanted) {
        // They would have to move out, and the next step clears them.
        if (pool_->workspace.memory() != nullptr) drop_gradients();
        pool_->workspace.release();
      }
      if (pool_->requests > 0) {
        pool_->changed.wait(lock);
        continue;
      }
      if (try_take_workspace(lock)) return true;
      pool_->changed.wait_for(lock, std::chrono::milliseconds(10));
    }
    return false;
  }

  bool try_take_workspace(detail::PoolLock& lock) {
    const int64_t bytes = detail::round_up(options_.workspace_bytes, detail::kBlockBytes);
    if (pool_->workspace.is_held() || bytes == 0) return true;
    // It never queues for a Ticket, so that requests do not queue behind it.
    if (!pool_->ticket_lock.is_free() || pool_->streaming != nullptr) return false;
    const detail::TicketLock::Ticket ticket(pool_->ticket_lock, lock);
    if (!pool_->residency.clear_for_workspace(bytes, lock)) return false;
    pool_->workspace.take(bytes);
    return true;
  }

  bool try_step() {
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    std::optional<at::Generator> device_generator;
    at::Tensor device_state;
    if (options_.workspace_bytes > 0) {
      for (const auto* slot : tree_.handles()) {
        if (!slot->is_parameter) buffers.emplace_back(slot->tensor, slot->tensor.detach().clone());
      }
      // For the kernels that PrivateRandom cannot reach.
      if (!pool_->options.device.is_cpu()) {
        device_state =
            device_generator.emplace(at::globalContext().defaultGenerator(pool_->options.device))
                .get_state();
      }
    }
    saw_backward_ = is_committed_ = is_unwinding_ = false;
    try {
      detail::PrivateRandom random(random_.clone());
      const detail::InterceptScope scope(*this);
      std::optional<detail::StepInWorkspace> lodged;
      if (const auto* memory = pool_->workspace.memory()) lodged.emplace(*memory, tree_);
      step_(done_);
      if (!is_unwinding_) {
        random_ = random.state();
        return true;
      }
    } catch (...) {
      // TorchScript replaces the exception's type, so the flag tells what this is.
      if (!is_unwinding_) throw;
    }
    for (const auto& [buffer, saved] : buffers) buffer.variable_data().copy_(saved);
    drop_gradients();
    if (device_generator) device_generator->set_state(device_state);
    const std::scoped_lock lock(pool_->mutex);
    ++pool_->stats.steps_redone;
    return false;
  }

  bool writes_parameter(const detail::OperatorCall& call) const {
    return std::ranges::any_of(detail::tensors_written_by(call), [&](const at::Tensor& tensor) {
      return parameters_.contains(tensor.storage().unsafeGetStorageImpl());
    });
  }

  void intercept(detail::OperatorCall& call) override {
    // After backward comes the optimizer, which changes its state even before its first operator.
    const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
    if (in_backward) saw_backward_ = true;
    if (saw_backward_ && !in_backward) is_committed_ = true;
    if (pool_->requests > 0 || is_unwinding_) give_way();
    if (!is_committed_ && writes_parameter(call)) is_committed_ = true;
    call.proceed();
  }

  bool only_watches() const override { return true; }

  void give_way() {
    detail::PoolLock lock(pool_->mutex);
    if (!is_unwinding_ && !pool_->workspace.is_wanted && !stopping_) {
      const detail::Moment start = detail::now();
      ++pool_->stats.preemptions;
      // The step may hold a lock that a request needs, so it never stands still for good.
      pool_->changed.wait_for(lock, std::chrono::seconds(2), [&] {
        return pool_->requests == 0 || pool_->workspace.is_wanted || stopping_;
      });
      pool_->timeline.add("wait", "training", start);
    }
    if (pool_->workspace.is_wanted && !is_committed_) is_unwinding_ = true;
    if (is_unwinding_)
      throw Error("A request needs this training step's memory. The step will be redone.");
  }

  std::shared_ptr<detail::Pool> pool_;
  std::shared_ptr<void> loan_;
  detail::ModuleTree tree_;
  std::function<void(int64_t)> step_;
  TrainingOptions options_;
  detail::PrivateRandom::State random_;
  detail::ThreadDevice device_of_caller_;
  std::optional<c10::Stream> stream_;
  std::unordered_set<const void*> parameters_;
  std::atomic<int64_t> done_ = 0;
  bool stopping_ = false;
  // A device's backward pass runs on a thread of its own.
  std::atomic<bool> saw_backward_ = false;
  std::atomic<bool> is_committed_ = false;
  std::atomic<bool> is_unwinding_ = false;
  std::future<void> finished_;
};

TrainingTask::TrainingTask(std::shared_ptr<detail::Pool> pool, const ModuleView& module,
                           std::function<void(int64_t)> step, const TrainingOptions& options,
                           std::shared_ptr<void> loan)
    : state_(std::make_unique<State>(std::move(pool), module, std::move(step), options,
                                     std::move(loan))) {}

TrainingTask::TrainingTask(TrainingTask&& other) noexcept = default;
TrainingTask& TrainingTask::operator=(TrainingTask&& other) noexcept = default;
TrainingTask::~TrainingTask() = default;

void TrainingTask::wait() {
  state_->wait();
}

void TrainingTask::stop() {
  state_->stop();
}

int64_t TrainingTask::steps_done() const {
  return state_->steps_done();
}

}  // namespace torchrig
