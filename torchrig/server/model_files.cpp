#include "torchrig/server/model_files.h"

#include <cstring>

#include <ATen/Parallel.h>

#include "torchrig/core/environment.h"
#include "torchrig/core/warnings.h"
#include "torchrig/pool/pipeline.h"
#include "torchrig/server/description.h"
#include "torchrig/server/worker.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kUsualBatch = 64;

// Counts the workers that one model has lost. It opens after three crashes or hangs in five
// minutes, or five losses of any kind in a row, as when each runs out of memory.
class CircuitBreaker {
 public:
  void record_failure(bool is_its_fault) {
    const std::scoped_lock lock(mutex_);
    const auto now = ServerClock::now();
    if (is_its_fault) faults_.push_back(now);
    std::erase_if(faults_, [&](auto moment) { return now - moment > std::chrono::minutes(5); });
    if (++in_a_row >= 5 || faults_.size() >= 3) open_until_ = now + std::chrono::minutes(5);
  }
  bool is_open() const { return ServerClock::now() < open_until_.load(); }

  std::atomic<int> in_a_row = 0;
  std::atomic<int64_t> total = 0;

 private:
  std::mutex mutex_;
  std::vector<ServerClock::time_point> faults_;
  std::atomic<ServerClock::time_point> open_until_ = ServerClock::time_point();
};

class FileModel : public ServedModel {
 public:
  FileModel(ModelFiles& files, std::string name, int64_t id, const ProgramFile& file,
            const Description& description)
      : files_(files), name_(std::move(name)), remote_(std::make_shared<RemoteModel>(id, file)) {
    const bool is_native = file.is_native();
    if (is_native && !file.trusts_native_code)
      fail_on(file.path,
              "an AOTInductor package, which holds native code. If you trust its source as you "
              "would a library's, add --trust-native-code.");
    if (is_native && !(description.inputs && description.outputs))
      fail_on(file.path,
              "native code does not name its inputs and outputs. Give them in a .json file "
              "of the same name.");
    platform = file.is_script() ? "pytorch_torchscript"
               : is_native      ? "pytorch_aoti"
                                : "pytorch_export";
    if (!is_native || files.worker_pool() == nullptr)
      program_.emplace(file, files.options().device, description.has_shared_state);
    if (program_ && !is_native) pool(*program_);
    has_graph_ = !is_native && !file.is_script();
    if (!description.has_shared_state &&
        (description.is_stateful || (program_ && program_->changes_itself())))
      fail_on(file.path, kStateIsNotShared);
    needs_affinity = description.has_shared_state;
    describe(description);
    file.require_unchanged();
  }

  TensorsByName run(const Tensors& inputs, int runner, size_t requests) override {
    try {
      TensorsByName outputs = files_.worker_pool() != nullptr
                                  ? run_in_worker(inputs, runner, requests)
                                  : run_here(inputs, runner);
      return names_outputs_ ? named_as(signature.outputs, std::move(outputs)) : outputs;
    } catch (const WritesToItself&) {
      throw;
    } catch (const NoWorker&) {
      throw;
    } catch (const std::exception& error) {
      remote_->file.require_unchanged();
      throw status_error_for(error);
    }
  }

  std::string obstacle() const override {
    return breaker_.is_open() ? "it keeps ending its workers, so its circuit breaker is open for "
                                "five minutes, or until its file is replaced"
                              : "";
  }
  PoolStats pool_stats() const override {
    return remote_->entry ? HandleCore(remote_->entry).stats() : PoolStats();
  }
  int64_t workers_lost() const override { return breaker_.total; }

 private:
  void pool(LoadedProgram& program) {
    const ModuleView module = program.module();
    const std::filesystem::path& path = remote_->file.path;
    const ModelOptions options{.name = name_, .concurrent = true};
    remote_->entry = module.script() != nullptr
                         ? entry_of(files_.pool().add(*module.script(), path, options))
                         : entry_of(files_.pool().add(*module.native(), path, options));
    remote_->entry->model.weights->keep_to_this_version();
    program.find_own_tensors();
  }

  void describe(const Description& description) {
    const std::filesystem::path& path = remote_->file.path;
    if (has_graph_ && (description.inputs || description.outputs))
      fail_on(path,
              "an exported program has its own signature. Take the inputs and outputs out of its "
              ".json file.");
    if (program_) signature = program_->signature();
    if (description.inputs && description.inputs->size() < signature.inputs.size() &&
        remote_->file.is_script())
      fail_on(path, "it takes ", signature.inputs.size(), " inputs, but its .json file lists ",
              description.inputs->size(), '.');
    signature.inputs = description.inputs.value_or(signature.inputs);
    signature.outputs = description.outputs.value_or(signature.outputs);
    has_types = has_graph_ || description.inputs.has_value();
    names_outputs_ = description.outputs.has_value();
    signature.max_batch = description.max_batch.value_or(1);
    signature.shared_state = description.has_shared_state;
    try {
      require_servable(signature);
    } catch (const Error& error) {
      fail_on(path, error.what());
    }
    if (has_graph_ && program_)
      signature.max_batch =
          std::min(description.max_batch.value_or(kUsualBatch), program_->most_rows());
    is_batched = signature.max_batch > 1 && !needs_affinity &&
                 (description.max_batch || (program_ && program_->keeps_rows_apart()));
  }

  void check(const Tensors& inputs) const override {
    if (has_graph_ && program_) program_->check(inputs);
  }

  TensorsByName run_here(const Tensors& inputs, int runner) const {
    // A model may write to its inputs, and they may be needed again.
    Tensors copies;
    for (const at::Tensor& input : inputs) copies.push_back(input.clone());
    TensorsByName outputs;
    const auto call = [&](Pipeline* pipeline) {
      std::optional<InterceptScope> scope;
      if (pipeline != nullptr) scope.emplace(*pipeline);
      // A pipeline sees the writes itself.
      const LoadedProgram::BeforeWrite before_write = [&](const at::Tensor& tensor) {
        if (pipeline == nullptr) mark_written(tensor);
      };
      if (program_) outputs = program_->call(copies, affinity == runner ? before_write : nullptr);
    };
    remote_->entry ? call_in_pool(*remote_->entry, call) : call(nullptr);
    return outputs;
  }

  void mark_written(const at::Tensor& tensor) const {
    const std::scoped_lock lock(remote_->entry->pool->mutex);
    if (Region* region = remote_->entry->model.weights->find(tensor)) region->is_dirty = true;
  }

  TensorsByName run_in_worker(const Tensors& inputs, int runner, size_t requests) {
    using enum WorkerLost::Cause;
    for (int attempt = 0;; ++attempt) {
      try {
        const auto start = ServerClock::now();
        TensorsByName outputs =
            files_.worker_pool()->worker_of(runner)->run(remote_, inputs, affinity == runner);
        // A standby cannot take over during a warm-up.
        const bool warms_up =
            !needs_affinity && ServerClock::now() - start < std::chrono::milliseconds(100);
        breaker_.in_a_row = 0;
        files_.worker_pool()->remember(remote_, warms_up ? inputs : Tensors());
        return outputs;
      } catch (const WorkerLost& lost) {
        if (lost.cause == BeforeTheCall && attempt < 3) continue;
        const std::string what = lost.cause == Crashed
                                     ? concat("crashed (", ::strsignal(lost.signal), ')')
                                 : lost.cause == Hung ? "ran past the time limit, and was ended"
                                                      : "was killed";
        ++breaker_.total;
        // The requests of a batch are tried again one by one, which shows whose fault it is.
        if (requests == 1) breaker_.record_failure(lost.cause == Crashed || lost.cause == Hung);
        warn(concat("A worker ", what, " in a call of ", quote(name_), '.',
                    needs_affinity ? " What that model had written to itself is lost." : "",
                    breaker_.is_open() ? " The model's circuit breaker is open." : ""));
        throw StatusError(kModelFailed, "The worker that ran the model ", what, '.');
      }
    }
  }

  ModelFiles& files_;
  std::string name_;
  std::optional<LoadedProgram> program_;
  std::shared_ptr<RemoteModel> remote_;
  bool has_graph_ = false;
  bool names_outputs_ = false;
  CircuitBreaker breaker_;
};

}  // namespace

ModelFiles::ModelFiles(FolderOptions options)
    : options_(std::move(options)),
      pool_({.device = options_.device, .capacity_bytes = options_.capacity_bytes, .workers = 0},
            {.is_shared = options_.workers > 0}) {
  load_libraries(options_.libraries);
  torch::nn::Module nothing;
  const std::shared_ptr<Pool> pool = entry_of(pool_.add(nothing))->pool;
  options_.device = pool->options.device;
  if (options_.workers == 0) return;
  const int64_t threads = env_integer("OMP_NUM_THREADS", 1, 4096)
                              .value_or(std::max(1, usable_cores() / options_.workers));
  worker_pool_.emplace(
      WorkerSetup{options_.worker_command, options_.libraries, static_cast<int>(threads),
                  options_.call_timeout, share_arena(pool->arena, options_.device)},
      options_.workers);
  // The cores are the workers'.
  at::set_num_threads(1);
}

std::shared_ptr<ServedModel> ModelFiles::load(const std::string& name,
                                              const std::filesystem::path& path,
                                              const FileStamp& stamp,
                                              const std::filesystem::path& description) {
  return std::make_shared<FileModel>(
      *this, name, next_id_++, ProgramFile{path, stamp, options_.trust_native_code},
      description.empty() ? Description() : Description::read(description));
}

}  // namespace torchrig::detail
