#include "torchrig/server/workers/worker.h"

#include <dlfcn.h>
#include <sys/prctl.h>

#include <csignal>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/warnings.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/server/workers/remote_weights.h"
#include "torchrig/server/workers/shared_arena.h"

// See Note [The front and a worker].
namespace torchrig::detail {
namespace {

struct WorkerModel {
  // The front has refused what may not go on in eval mode.
  WorkerModel(const ProgramFile& file, Exchange& exchange, std::byte* arena, at::Device device)
      : backend(Backend::load(file, device, /*same_in_eval=*/true)),
        weights(backend->module(), file, exchange, arena, device) {
    backend->prepare();
  }

  std::unique_ptr<Backend> backend;
  RemoteWeights weights;
};

class Worker : Immovable {
 public:
  Worker() : exchange_(Descriptor(kWorkerSocket), kWorkerExchange) {
    ::pthread_mutex_lock(&exchange_.header().life);
    report_crashes();
  }

  void serve() {
    while (std::optional<message::Any> order = exchange_.receive()) {
      if (const auto* setup = std::get_if<message::Setup>(&*order)) {
        set_up(*setup);
        continue;
      }
      exchange_.header().has_started = true;
      try {
        auto* const call = std::get_if<message::Run>(&*order);
        exchange_.send(call != nullptr ? run(*call) : load(std::get<message::Load>(*order)));
      } catch (const WritesToItself&) {
        exchange_.send(message::Writes());
      } catch (const std::exception& error) {
        const StatusError failure = status_error_for(error);
        exchange_.send(message::Failed{failure.status, failure.what()});
      }
    }
  }

 private:
  void report_crashes() {
    static std::atomic<int>* const reported = &exchange_.header().signal;
    struct sigaction action{};
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_NODEFER);
    action.sa_handler = [](int signal) {
      *reported = signal;
      std::ignore = std::raise(signal);
    };
    for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL})
      ::sigaction(signal, &action, nullptr);
  }

  // A device that has failed is of no more use to this process, so that counts as a crash.
  void finish_work_on_device() const try {
    if (has_streams(device_)) current_stream(device_).synchronize();
  } catch (const c10::Error& error) {
    warn(concat("A worker's device has failed: ", reason(error)));
    std::abort();
  }

  void set_up(const message::Setup& setup) {
    load_libraries(setup.libraries);
    at::set_num_threads(setup.threads);
    device_ = at::Device(setup.device);
    most_output_bytes_ = setup.most_output_bytes;
    arena_ = open_arena(
        {device_, setup.arena_bytes, Descriptor(kWorkerArena), setup.ipc_handle, setup.ipc_offset});
    on_device_.reset_device(device_);
    // LibTorch starts its threads and its libraries at their first use.
    const at::Tensor x = at::ones({256, 256}, device_);
    at::layer_norm(at::linear(x, x, x[0]).softmax(1), {256}).sum().item();
    exchange_.send(message::Done());
  }

  message::Done load(const message::Load& order) {
    for (const int64_t id : order.retired) models_.erase(id);
    models_.erase(order.model);
    RemoteWeights& weights = models_
                                 .try_emplace(order.model, ProgramFile{order.path, {}, order.kind},
                                              exchange_, arena_.get(), device_)
                                 .first->second.weights;
    weights.follow(order.places, /*streams=*/false);
    weights.touch();
    return {};
  }

  message::Done run(message::Run& order) {
    auto& [backend, weights] = models_.at(order.model);
    weights.follow(order.places, order.streams);
    // Also after an exception, the front may reuse the weights' memory.
    const AtExit finish([&] { finish_work_on_device(); });
    const VariantScope variants(weights.tree(), order.variants, arena_.get(), device_);
    std::optional<Pipeline> pipeline;
    weights.open_pipeline(pipeline);
    BackendCall call{order.method, order.inputs, order.has_own_state ? &order.own_state : nullptr};
    call.lengths = order.lengths;
    if (order.may_write) call.before_write = std::bind_front(&RemoteWeights::take_over, &weights);
    TensorsByName outputs = backend->call(call);
    if (const int64_t bytes = count_bytes(outputs); bytes > most_output_bytes_)
      throw answer_too_large(bytes, most_output_bytes_);
    return {std::move(outputs), std::move(order.own_state)};
  }

  Exchange exchange_;
  CpuTuning tuning_;
  at::Device device_ = at::kCPU;
  c10::OptionalDeviceGuard on_device_;
  int64_t most_output_bytes_ = 0;
  std::shared_ptr<std::byte> arena_;
  std::map<int64_t, WorkerModel> models_;
};

}  // namespace

void remove_openmp_file() {
  at::get_num_threads();
  ::unlink(concat("/dev/shm/__KMP_REGISTERED_LIB_", ::getpid(), '_', ::getuid()).c_str());
}

void load_libraries(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    if (::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
      fail("Cannot load the library ", quote(path), ": ", escape(::dlerror()),
           '.');  // NOLINT(concurrency-mt-unsafe)
  }
}

int run_worker() {
  // If the front has gone before this, the socket is closed, and serve() returns at once.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A terminal or a service manager signals the whole group. The front still has requests to
  // finish.
  for (const int signal : {SIGINT, SIGTERM}) std::ignore = std::signal(signal, SIG_IGN);
  remove_openmp_file();
  Worker worker;
  worker.serve();
  std::_Exit(0);
}

}  // namespace torchrig::detail
