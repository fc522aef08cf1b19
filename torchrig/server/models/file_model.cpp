#include "torchrig/server/models/file_model.h"

#include <cstring>

#include "torchrig/pool/local_weights.h"
#include "torchrig/server/models/method_binding.h"

namespace torchrig::detail {

FileModel::FileModel(ModelHost& host, std::string name, const VersionFiles& files)
    : FolderModel(host, std::move(name)),
      description_(files.describe()),
      remote_(std::make_shared<RemoteModel>(host.new_model_id(),
                                            ProgramFile::at(files.path, files.stamp))) {
  using enum ProgramFile::Kind;
  const ProgramFile& file = remote_->file;
  if (!description_.base.empty())
    fail_on(files.json, "it names a \"base\", but ", quote(file.path.filename().string()),
            " is a whole model. Take one of the two out.");
  if (file.kind == Native && !host.options().trust_native_code)
    fail_on(file.path,
            "an AOTInductor package, which holds native code. If you trust its source as you "
            "would a library's, add --trust-native-code.");
  platform = file.kind == Script   ? "pytorch_torchscript"
             : file.kind == Native ? "pytorch_aoti"
                                   : "pytorch_export";
  identity = files.identity();
  if (file.kind != Native || host.worker_pool() == nullptr)
    backend_ = Backend::load(file, host.options().device, description_.has_shared_state);
  if (file.kind != Native) {
    const ModuleView module = backend_->module();
    const ModelOptions options{.name = name_, .concurrent = true};
    remote_->entry = module.script() != nullptr
                         ? entry_of(host.pool().add(*module.script(), file.path, options))
                         : entry_of(host.pool().add(*module.native(), file.path, options));
    remote_->entry->model.weights->keep_to_this_version();
  }
  if (backend_) facts_ = backend_->prepare();
  try {
    bind(file.kind, facts_, description_);
  } catch (const Error& error) {
    fail_on(file.path, error.what());
  }
  if (!description_.text.empty()) {
    if (!files.tokenizer_stamp)
      fail_on(files.json, "it has a \"task\", but there is no ",
              quote(files.tokenizer.filename().string()), " beside it. Add the model's tokenizer.");
    take_text(Tokenizer(files.tokenizer), description_.text, facts_, files.json);
    if (FileStamp::of(files.tokenizer) != files.tokenizer_stamp) throw FileHasChanged();
  }
  for (ServedMethod& each : methods) each.family = remote_->id + 1;
  file.require_unchanged();
}

void FileModel::check(const ServedMethod& method, const TensorsByName& inputs) const {
  if (backend_) backend_->check(method.name, inputs);
}

Outcome FileModel::run(const Invocation& call) {
  std::vector<VariantRows> variants;
  for (const auto& [model, rows] : call.models)
    variants.push_back({dynamic_cast<const FolderModel&>(*model).variant(), rows});
  try {
    return host_.worker_pool() != nullptr ? run_in_worker(call, variants)
                                          : run_here(call, variants);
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

Outcome FileModel::run_here(const Invocation& call, std::span<const VariantRows> variants) {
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
    own.lengths = call.lengths;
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
  const auto run_variants = [&](LocalWeights* arriving, std::vector<HeldRows>& held) {
    const PoolEntry& entry = *remote_->entry;
    const VariantScope scope(entry.model.weights->tree(), held, entry.pool->arena.address(0),
                             entry.pool->options.device);
    run(arriving);
  };
  remote_->entry ? call_with_variants(*remote_->entry, variants, run_variants) : run(nullptr);
  return outcome;
}

Outcome FileModel::run_in_worker(const Invocation& call, std::span<const VariantRows> variants) {
  using enum WorkerLost::Cause;
  WorkerPool& workers = *host_.worker_pool();
  for (int attempt = 0;; ++attempt) {
    try {
      Outcome outcome =
          workers.worker_of(call.runner)
              ->run(remote_,
                    {.method = call.method.name,
                     .may_write = shares_state,
                     .inputs = call.inputs,
                     .has_own_state = call.own_state != nullptr,
                     .own_state = call.own_state != nullptr ? *call.own_state : Tensors(),
                     .lengths = call.lengths},
                    variants);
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
  ResidencyStatistics all = FolderModel::residency();
  all.workers_lost = workers_lost_;
  return all;
}

uint64_t FileModel::digest() const {
  PooledBase& base = PooledBase::of(*remote_->entry);
  uint64_t sum = 0;
  const auto add_up = [&](const PooledBase::Digests& all) { sum = all.values.without({})[0]; };
  const auto known = base.known_digests();
  known ? add_up(*known) : base.with_values(add_up);
  return sum;
}

void FileModel::load_in_workers() {
  WorkerPool* const workers = host_.worker_pool();
  if (workers == nullptr) return;
  for (const std::shared_ptr<WorkerProcess>& worker : workers->living()) {
    try {
      worker->load(remote_);
    } catch (const WorkerLost& lost) {
      if (lost.cause == WorkerLost::Cause::Loading) throw record_loss(lost, true);
    }
  }
  workers->remember(remote_, nullptr);
}

void FileModel::make_warm(bool pins) {
  bring_in_weights(pins);
  is_pinned_ = is_pinned_ || pins;
  load_in_workers();
}

std::shared_ptr<void> FileModel::warm_for_variant(bool pins) {
  std::shared_ptr<void> pin;
  if (pins) {
    ++pinned_variants_;
    pin = {this, [weak = weak_from_this()](void* /*base*/) {
             if (const auto base = weak.lock(); base && --base->pinned_variants_ == 0)
               base->unpin_if_unwanted();
           }};
  }
  bring_in_weights(pins);
  load_in_workers();
  return pin;
}

void FileModel::unpin_if_unwanted() const {
  if (remote_->entry && !is_pinned()) HandleCore(remote_->entry).unpin();
}

void FileModel::cool() {
  is_warm_ = false;
  if (is_pinned_.exchange(false)) unpin_if_unwanted();
}

}  // namespace torchrig::detail
