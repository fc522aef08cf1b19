#include "torchrig/server/models/file_model.h"

#include <cstring>

#include "torchrig/pool/local_weights.h"
#include "torchrig/server/models/method_binding.h"

namespace torchrig::detail {

FileModel::FileModel(ModelHost& host, std::string name, const VersionFiles& files)
    : host_(host),
      name_(std::move(name)),
      remote_(std::make_shared<RemoteModel>(host.new_model_id(),
                                            ProgramFile::at(files.path, files.stamp))) {
  using enum ProgramFile::Kind;
  const Description description = files.describe();
  const ProgramFile& file = remote_->file;
  if (file.kind == Native && !host.options().trust_native_code)
    fail_on(file.path,
            "an AOTInductor package, which holds native code. If you trust its source as you "
            "would a library's, add --trust-native-code.");
  platform = file.kind == Script   ? "pytorch_torchscript"
             : file.kind == Native ? "pytorch_aoti"
                                   : "pytorch_export";
  identity = files.identity();
  if (file.kind != Native || host.worker_pool() == nullptr)
    backend_ = Backend::load(file, host.options().device, description.has_shared_state);
  if (file.kind != Native) {
    const ModuleView module = backend_->module();
    const ModelOptions options{.name = name_, .concurrent = true};
    remote_->entry = module.script() != nullptr
                         ? entry_of(host.pool().add(*module.script(), file.path, options))
                         : entry_of(host.pool().add(*module.native(), file.path, options));
    remote_->entry->model.weights->keep_to_this_version();
  }
  std::vector<MethodFacts> facts = backend_ ? backend_->prepare() : std::vector<MethodFacts>();
  try {
    bind_methods(*this, file.kind, std::move(facts), description);
    choose_sequencing(description);
    for (ServedMethod& each : methods)
      each.binding.most_state_bytes = host.options().max_state_bytes / 4;
  } catch (const Error& error) {
    fail_on(file.path, error.what());
  }
  file.require_unchanged();
}

void FileModel::choose_sequencing(const Description& description) {
  using enum ProgramFile::Kind;
  const ProgramFile::Kind kind = remote_->file.kind;
  shares_state = description.has_shared_state;
  if (description.is_stateful && !shares_state) fail(kStateIsNotShared);
  can_keep_writes = !shares_state && kind != Native;
  has_own_state = can_keep_writes && std::ranges::any_of(methods, [](const ServedMethod& each) {
                    return each.writes.load();
                  });
  sequence_idle_time = std::chrono::ceil<ServerClock::duration>(description.sequence_idle_time);
  const bool has_pairs = !description.state.empty() || !description.controls.empty();
  if (!shares_state && (has_pairs || has_own_state || kind == Script)) {
    sequencing = Sequencing::Kept;
  } else if (shares_state || kind == Exported) {
    sequencing = Sequencing::Ignored;
  }
}

void FileModel::check(const ServedMethod& method, const TensorsByName& inputs) const {
  if (backend_) backend_->check(method.name, inputs);
}

Outcome FileModel::run(const Invocation& call) {
  try {
    return host_.worker_pool() != nullptr ? run_in_worker(call) : run_here(call);
  } catch (const WritesToItself&) {
    throw;
  } catch (const NoWorker&) {
    throw;
  } catch (const std::exception&) {
    if (FileStamp::of(remote_->file.path) == remote_->file.stamp) throw;
    is_outdated_ = true;
    throw FileHasChanged();
  }
}

Outcome FileModel::run_here(const Invocation& call) {
  // A model may write to its inputs and its state, which are needed again if the call fails.
  TensorsByName inputs = call.inputs;
  for (auto& input : inputs) input.second = input.second.clone();
  Outcome outcome;
  for (size_t i = 0; call.own_state != nullptr && i < call.own_state->size(); ++i)
    outcome.own_state.push_back((*call.own_state)[i].clone());
  const auto run = [&](LocalWeights* arriving) {
    std::optional<Pipeline> pipeline;
    if (arriving != nullptr) pipeline.emplace(*remote_->entry->model.weights, *arriving);
    BackendCall own{call.method.name, inputs,
                    call.own_state != nullptr ? &outcome.own_state : nullptr};
    if (shares_state) {
      own.before_write = [&](const at::Tensor& tensor) {
        const std::scoped_lock lock(remote_->entry->pool->mutex);
        if (Region* region = remote_->entry->model.weights->find(tensor)) region->is_dirty = true;
      };
    }
    const auto start = ServerClock::now();
    outcome.outputs = backend_->call(own);
    outcome.time = ServerClock::now() - start;
  };
  remote_->entry ? call_in_pool(*remote_->entry, run) : run(nullptr);
  return outcome;
}

Outcome FileModel::run_in_worker(const Invocation& call) {
  using enum WorkerLost::Cause;
  WorkerPool& workers = *host_.worker_pool();
  for (int attempt = 0;; ++attempt) {
    try {
      Outcome outcome = workers.worker_of(call.runner)
                            ->run(remote_, {.method = call.method.name,
                                            .may_write = shares_state,
                                            .inputs = call.inputs,
                                            .has_own_state = call.own_state != nullptr,
                                            .own_state = call.own_state != nullptr ? *call.own_state
                                                                                   : Tensors()});
      breaker_.record_survival();
      // A standby cannot take over during a warm-up.
      const bool warms_up = !shares_state && outcome.time < std::chrono::milliseconds(100);
      workers.remember(remote_, warms_up ? &call : nullptr);
      return outcome;
    } catch (const WorkerLost& lost) {
      if (lost.cause == BeforeTheCall && attempt < 3) continue;
      // The requests of a batch are tried again one by one, which shows whose fault it is.
      StatusError error = record_loss(lost, call.requests == 1 || lost.cause == Loading);
      if (lost.cause != Loading || breaker_.is_open()) throw error;
    }
  }
}

StatusError FileModel::record_loss(const WorkerLost& lost, bool counts) {
  using enum WorkerLost::Cause;
  const std::string what = lost.signal != 0     ? concat("crashed (", ::strsignal(lost.signal), ')')
                           : lost.cause == Hung ? "ran past the time limit, and was ended"
                                                : "was killed";
  const char* const when = lost.cause == Loading ? " while it loaded " : " in a call of ";
  ++workers_lost_;
  // Any client can send a slow request, and that must not take the model from the others.
  if (lost.cause == Hung) {
    breaker_.record_survival();
  } else if (counts) {
    breaker_.record_loss(lost.cause == Crashed || lost.cause == Loading);
  }
  host_.log().write(LogLevel::Error, "call_lost", name_,
                    concat("A worker ", what, when, "the model.",
                           shares_state ? " What the model had written to itself is lost." : "",
                           breaker_.is_open() ? " The model's circuit breaker is open." : ""));
  return StatusError(Status::ModelFailed, "The worker ", what, when, "the model.");
}

std::string FileModel::obstacle() const {
  return breaker_.is_open()
             ? "it keeps ending its workers, so its circuit breaker is open for five "
               "minutes, or until its file is replaced"
             : "";
}

ResidencyStatistics FileModel::residency() const {
  if (!remote_->entry) return {.workers_lost = workers_lost_};
  const HandleCore handle(remote_->entry);
  const PoolStats stats = handle.stats();
  return {stats.loads, stats.evictions, workers_lost_, stats.bytes_in_use, handle.is_resident()};
}

void FileModel::warm(bool pins) {
  if (remote_->entry) {
    const HandleCore handle(remote_->entry);
    try {
      // Only a pin waits for the weights.
      if (pins || handle.prefetch()) handle.pin();
    } catch (const Error& error) {
      if (pins || error.kind() != Error::Kind::Capacity) throw;
    }
    if (!pins && !is_pinned_) handle.unpin();
  }
  is_pinned_ = is_pinned_ || pins;
  if (WorkerPool* workers = host_.worker_pool()) {
    for (const std::shared_ptr<WorkerProcess>& worker : workers->living()) {
      try {
        worker->load(remote_);
      } catch (const WorkerLost& lost) {
        if (lost.cause == WorkerLost::Cause::Loading) throw record_loss(lost, true);
      }
    }
    workers->remember(remote_, nullptr);
  }
  if (!is_warm_)
    host_.log().write(LogLevel::Info, "warm", name_,
                      is_pinned_ ? "A version is warm, and pinned." : "A version is warm.");
  is_warm_ = true;
}

void FileModel::cool() {
  is_warm_ = false;
  if (is_pinned_.exchange(false) && remote_->entry) HandleCore(remote_->entry).unpin();
}

void FileModel::evict() {
  if (remote_->entry && !is_pinned_) HandleCore(remote_->entry).evict();
}

}  // namespace torchrig::detail
