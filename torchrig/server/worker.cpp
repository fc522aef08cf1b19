#include "torchrig/server/worker.h"

#include <dlfcn.h>
#include <sys/prctl.h>

#include <csignal>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/warnings.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/inference/fused_operators.h"
#include "torchrig/module/evaluation.h"
#include "torchrig/pool/row_lookup.h"
#include "torchrig/pool/weights.h"
#include "torchrig/server/exchange.h"
#include "torchrig/server/program_file.h"
#include "torchrig/server/shared_arena.h"

// See Note [The front and a worker].
namespace torchrig::detail {
namespace {

// A model whose weights are in the front's arena. As an interceptor, it asks for those that an
// operator needs.
class WorkerModel : Interceptor, Immovable {
 public:
  WorkerModel(const ProgramFile& file, Exchange& exchange, std::byte* arena, at::Device device)
      : exchange_(exchange),
        arena_(arena),
        device_(device),
        // The front has refused what may not go on in eval mode.
        program_(file, device, /*same_in_eval=*/true),
        weights_(ModuleTree(program_.module()),
                 file.is_native() ? std::filesystem::path() : file.path, {}, false, device,
                 INT64_MAX, file.path.filename()),
        places_(weights_.regions().size(), kAbsent) {
    for (const auto& node : weights_.tree().nodes) set_training(node.module, false);
    program_.find_own_tensors();
    weights_.rest();
  }

  void follow(const std::vector<int64_t>& places) {
    for (Region& region : weights_.regions()) {
      int64_t& place = places_[region.index];
      if (place == kOwn || place == places.at(region.index)) continue;
      place = places[region.index];
      place == kAbsent ? weights_.make_absent(region)
                       : make_present(region.storage, arena_ + place);
    }
  }

  // Fills in the page tables, which the first call would otherwise wait for.
  void touch_weights() {
    constexpr int64_t kFaultAround = 64 << 10;
    for (const Region& region : weights_.regions()) {
      for (int64_t at = 0; device_.is_cpu() && places_[region.index] >= 0 && at < region.bytes;
           at += kFaultAround)
        static_cast<void>(*static_cast<volatile std::byte*>(arena_ + places_[region.index] + at));
    }
  }

  TensorsByName call(const Tensors& inputs, bool may_write, bool streams) {
    streams_ = streams;
    std::optional<InterceptScope> scope;
    if (streams || std::ranges::count(places_, kAbsent) > 0)
      scope.emplace(static_cast<Interceptor&>(*this));
    return program_.call(inputs, may_write
                                     ? LoadedProgram::BeforeWrite(
                                           [this](const at::Tensor& tensor) { take_over(tensor); })
                                     : nullptr);
  }

 private:
  static constexpr int64_t kAbsent = -1;
  static constexpr int64_t kOwn = -2;

  // From now on it has a copy in this process.
  void take_over(const at::Tensor& tensor) {
    Region* region = weights_.find(tensor);
    if (region == nullptr || places_[region->index] == kOwn) return;
    if (places_[region->index] == kAbsent) ask(Message::Need, {region});
    places_[region->index] = kOwn;
    const NoInterception hidden;
    make_present(region->storage,
                 at::empty({0}, tensor.options().dtype(at::kByte)).set_(region->storage).clone());
  }

  void intercept(OperatorCall& call) override {
    // As in Pipeline.
    if (streams_ && is_joined_linear(call.op())) return call.finish({});
    const std::vector<Region*> regions = weights_.among(call.arguments());
    // TorchScript may run operators on several threads.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!regions.empty()) lock.lock();
    if (std::ranges::any_of(
            regions, [&](const Region* region) { return places_[region->index] == kAbsent; })) {
      if (look_up_rows(call, regions)) return;
      ask(Message::Need, regions);
    }
    call.proceed();
  }

  // As Pipeline::look_up_early().
  bool look_up_rows(OperatorCall& call, const std::vector<Region*>& regions) {
    if (streams_ || !device_.is_cpu() || regions.size() != 1 ||
        call.schema().name() != "aten::embedding" || !call.schema().overload_name().empty() ||
        weights_.find(call.arguments()[1].toTensor()) != nullptr)
      return false;
    weights_.wake();
    const AtExit close([&] { weights_.rest(); });
    if (weights_.source_has_changed()) return false;
    at::Tensor rows = look_up_in_source(*regions[0], call.arguments()[0].toTensor(),
                                        call.arguments()[1].toTensor());
    if (!rows.defined()) return false;
    ask(Message::Postpone, regions);
    call.finish(std::move(rows));
    return true;
  }

  void ask(Message kind, const std::vector<Region*>& regions) {
    // The front may now overwrite what earlier operators read.
    if (has_streams(device_)) current_stream(device_).synchronize();
    std::vector<int64_t> indices;
    indices.reserve(regions.size());
    for (const Region* region : regions) indices.push_back(static_cast<int64_t>(region->index));
    exchange_.begin_message();
    exchange_.put(indices);
    exchange_.send(kind);
    if (exchange_.receive() != Message::Places) fail("The weights did not arrive.");
    follow(exchange_.take_numbers());
  }

  Exchange& exchange_;
  std::byte* arena_;
  at::Device device_;
  LoadedProgram program_;
  Weights weights_;
  std::vector<int64_t> places_;
  std::mutex mutex_;
  bool streams_ = false;
};

class Worker : Immovable {
 public:
  Worker() : exchange_(Descriptor(kWorkerSocket), kWorkerExchange) {
    ::pthread_mutex_lock(&exchange_.header().life);
    report_crashes();
  }

  // The first message is there from the start: {libraries, threads, the arena's handle}.
  void set_up() {
    std::vector<std::string> libraries(exchange_.take_number());
    for (std::string& path : libraries) path = exchange_.take_text();
    load_libraries(libraries);
    at::set_num_threads(static_cast<int>(exchange_.take_number()));
    device_ = at::Device(exchange_.take_text());
    ArenaHandle handle{device_, exchange_.take_number(), Descriptor(kWorkerArena)};
    handle.ipc_handle = exchange_.take_text();
    handle.offset = exchange_.take_number();
    arena_ = open_arena(handle);
    on_device_.reset_device(device_);
    // LibTorch starts its threads and its libraries at their first use.
    const at::Tensor x = at::ones({256, 256}, device_);
    at::layer_norm(at::linear(x, x, x[0]).softmax(1), {256}).sum().item();
    exchange_.send(Message::Done);
  }

  void serve() {
    for (Message kind{}; (kind = exchange_.receive()) != Message::None;) {
      try {
        kind == Message::Load ? load() : run();
        exchange_.send(Message::Done);
      } catch (const WritesToItself&) {
        exchange_.send(Message::Writes);
      } catch (const std::exception& error) {
        const StatusError status_error = status_error_for(error);
        exchange_.begin_message();
        exchange_.put(status_error.status);
        exchange_.put(status_error.what());
        exchange_.send(Message::Failed);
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

  void load() {
    for (const int64_t id : exchange_.take_numbers()) models_.erase(id);
    const int64_t id = exchange_.take_number();
    ProgramFile file{exchange_.take_text(), {}, exchange_.take_number() != 0};
    const std::vector<int64_t> places = exchange_.take_numbers();
    models_.erase(id);
    WorkerModel& model =
        models_.try_emplace(id, file, exchange_, arena_.get(), device_).first->second;
    if (places.empty()) return;
    model.follow(places);
    model.touch_weights();
  }

  void run() {
    exchange_.header().has_started_run = true;
    WorkerModel& model = models_.at(exchange_.take_number());
    const bool may_write = exchange_.take_number() != 0;
    const bool streams = exchange_.take_number() != 0;
    model.follow(exchange_.take_numbers());
    Tensors inputs;
    for (auto& entry : exchange_.take_tensors()) inputs.push_back(std::move(entry.second));
    // Also after an exception, the front may reuse the weights' memory.
    const AtExit finish([&] { finish_work_on_device(); });
    const TensorsByName outputs = model.call(inputs, may_write, streams);
    exchange_.begin_message();
    exchange_.put(outputs);
  }

  Exchange exchange_;
  CpuTuning tuning_;
  at::Device device_ = at::kCPU;
  c10::OptionalDeviceGuard on_device_;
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
  worker.set_up();
  worker.serve();
  std::_Exit(0);
}

}  // namespace torchrig::detail
