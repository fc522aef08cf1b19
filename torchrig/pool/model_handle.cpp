#include "torchrig/pool/model_handle.h"

#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/values.h"
#include "torchrig/pool/comparison.h"
#include "torchrig/pool/local_weights.h"
#include "torchrig/pool/pool_entry.h"
#include "torchrig/pool/variant_slot.h"

namespace torchrig::detail {
namespace {

thread_local int pool_depth = 0;

// Sole use of a model, then the pool's mutex, then a Ticket.
class Access : Immovable {
 public:
  explicit Access(PoolEntry& entry, bool only_runs = false)
      : entry_(entry), model_(take(entry.model)), lock_(entry.pool->mutex) {
    if (!only_runs || !entry.pool->residency.is_ready_and_pinned(entry.model))
      ticket_.emplace(entry.pool->ticket_lock, lock_);
  }

  PoolLock& lock() { return lock_; }

  // Makes the model's source ready, and finds the resident allocations that it can share.
  void prepare() {
    Pool& pool = *entry_.pool;
    pool.residency.recover(entry_.model, lock_);
    {
      Comparison comparison(pool, entry_.model);
      if (!comparison.is_needed()) return;
      ticket_.reset();
      comparison.run(lock_);
    }
    ticket_.emplace(pool.ticket_lock, lock_);
    pool.residency.recover(entry_.model, lock_);
  }

  // Lets others go on, and keeps only the model.
  void leave_pool() {
    ticket_.reset();
    lock_.unlock();
  }
  void share_model() { model_.unlock(); }

 private:
  // Two calls that each waited for the other's memory would never end.
  static PoolLock take(PooledModel& model) {
    if (is_inside_pool()) {
      fail(quote(model.name),
           " was used from inside a pooled call or a training step. Make the calls one after the "
           "other.");
    }
    return PoolLock(model.call_mutex);
  }

  PoolEntry& entry_;
  PoolLock model_;
  PoolLock lock_;
  std::optional<TicketLock::Ticket> ticket_;
};

// Training stands still from here until the request ends.
class Request : Immovable {
 public:
  explicit Request(Pool& pool) : pool_(pool) { ++pool_.requests; }
  ~Request() {
    const std::scoped_lock lock(pool_.mutex);
    --pool_.requests;
    pool_.changed.notify_all();
  }

 private:
  Pool& pool_;
};

[[noreturn]] void reject_size(const Pool& pool, const PooledModel& model, const char* why) {
  fail_as(Error::Kind::Capacity, quote(model.name), " needs ", model.weights->room(),
          " bytes at once, as ", why, ", but the pool has ", pool.residency.room_for(model),
          " that are not pinned. Raise PoolOptions::capacity_bytes, or unpin a model.");
}

void bind_all(Pool& pool, PooledModel& model, PoolLock& lock) {
  for (Region* region : model.weights->order()) {
    pool.transfers.wait_for(model, *region, lock);
    // Later calls may come on any stream, so the copy itself must have ended.
    wait_on_host(std::exchange(region->arrival, nullptr));
    pool.placement.bind(*region);
  }
  model.is_settled = true;
}

// Gives the model its memory, and returns whether its weights have to be waited for one by one.
bool admit(Pool& pool, PooledModel& model, PoolLock& lock) {
  static const int cores = usable_cores();
  model.copies_on_demand = pool.route.is_direct() && at::get_num_threads() >= cores;
  if (model.placed == model.regions()) {
    pool.count(model, &PoolStats::hits);
  } else if (!pool.residency.can_fit(model)) {
    if (!model.pipelined) reject_size(pool, model, "it is not pipelined");
    if (!pool.residency.clear_for_streaming(model, lock))
      reject_size(pool, model, "pinned models are in the way");
    return true;
  } else if (!pool.residency.bring_in(model, true, lock)) {
    reject_size(pool, model, "pinned models are in the way");
  }
  if (model.is_settled) return false;
  return model.pipelined && (model.pending > 0 || !model.has_plan);
}

}  // namespace

bool is_inside_pool() {
  return pool_depth > 0;
}

InsidePool::InsidePool() {
  ++pool_depth;
}

InsidePool::~InsidePool() {
  --pool_depth;
}

void call_in_pool(PoolEntry& entry, const std::function<void(LocalWeights*)>& body,
                  std::vector<PooledModel*> beside) {
  Pool& pool = *entry.pool;
  PooledModel& model = entry.model;
  const Request request(pool);
  Access access(entry, /*only_runs=*/beside.empty());
  const AtExit hand_over([&] {
    if (!access.lock().owns_lock()) access.lock().lock();
    pool.transfers.end_call(model);
  });
  for (PooledModel* other : beside) pool.residency.recover(*other, access.lock());
  access.prepare();
  std::optional<LocalWeights> arriving;
  if (admit(pool, model, access.lock())) arriving.emplace(pool, model);
  pool.residency.begin_call(model);
  // Those that have a place are held first, so that they do not make room for the others.
  std::ranges::partition(beside, [](const PooledModel* other) { return other->placed > 0; });
  for (PooledModel* other : beside) pool.residency.begin_call_beside(*other, access.lock());
  std::vector<PooledModel*> unsettled;
  if (!arriving && !model.is_settled) unsettled.push_back(&model);
  std::ranges::copy_if(beside, std::back_inserter(unsettled), [](const PooledModel* other) {
    return other->placed > 0 && !other->is_settled;
  });
  // One event must stand for all earlier calls too, whatever their streams.
  const Event earlier = model.last_compute;
  access.leave_pool();

  const Moment start = now();
  bool succeeded = false;
  const AtExit release([&] {
    pool.timeline.add("compute", model.name, start);
    const std::scoped_lock lock(pool.mutex);
    if (succeeded && arriving) arriving->plan();
    if (pool.streaming == &model) pool.streaming = nullptr;
    if (model.last_compute != earlier) pool.route.compute_waits_for(model.last_compute);
    model.last_compute = pool.route.after_compute();
    pool.residency.end_call(model);
    for (PooledModel* other : beside) {
      other->last_compute = model.last_compute;
      pool.residency.end_call(*other);
    }
  });
  for (PooledModel* each : unsettled) {
    PoolLock lock(pool.mutex);
    bind_all(pool, *each, lock);
  }
  if (model.concurrent && !arriving) access.share_model();
  pool.route.compute_waits_for(earlier);
  const InsidePool inside;
  body(arriving ? &*arriving : nullptr);
  if (const std::scoped_lock lock(pool.mutex);
      model.maps_files && model.weights->source_has_changed())
    fail("The file of ", quote(model.name),
         " was rewritten during a call. Try again. To replace a file that is in use, write another "
         "and rename it.");
  succeeded = true;
}

std::shared_ptr<void> lend(const std::shared_ptr<PoolEntry>& entry) {
  Pool& pool = *entry->pool;
  PooledModel& model = entry->model;
  const Request request(pool);
  Access access(*entry);
  if (model.is_lent) fail(quote(model.name), " is being trained. Stop that task first.");
  access.prepare();
  if (!pool.residency.can_fit(model) || !pool.residency.bring_in(model, true, access.lock()))
    reject_size(pool, model, "it is to be trained");
  bind_all(pool, model, access.lock());
  pool.route.compute_waits_for(model.last_compute);
  pool.residency.set_lent(model, true);
  return {entry.get(), [entry](void* /*lent*/) {
            const std::scoped_lock lock(entry->pool->mutex);
            entry->pool->residency.set_lent(entry->model, false);
          }};
}

HandleCore HandleCore::with_variant(const std::filesystem::path& path,
                                    const VariantOptions& options) const {
  if (variant_)
    fail("The base of ", quote(path.string()), " is itself a variant. Give it that one's base.");
  HandleCore handle(entry_);
  handle.variant_ = std::make_shared<VariantSlot>(entry_, path, options);
  return handle;
}

void HandleCore::call(const std::function<void()>& body,
                      const std::vector<const HandleCore*>& rows) const {
  const auto run = [&](LocalWeights* arriving) {
    const c10::InferenceMode inference;
    // A kernel that TorchScript has fused would read weights outside any operator.
    const torch::jit::GraphOptimizerEnabledGuard plain_graphs(false);
    std::optional<Pipeline> pipeline;
    if (arriving != nullptr) pipeline.emplace(*entry_->model.weights, *arriving);
    body();
  };
  if (rows.empty() && !variant_) return call_in_pool(*entry_, run);
  std::vector<VariantSlot*> slots;
  for (const HandleCore* row : rows.empty() ? std::vector{this} : rows) {
    if (row->entry_ != entry_)
      fail("call_mixed() was given both ", quote(entry_->model.name), " and ",
           quote(row->entry_->model.name), " as bases. Give it the variants of one.");
    slots.push_back(row->variant_.get());
  }
  call_variants(*entry_, slots, run);
}

void HandleCore::require_rows(const c10::IValue& input, size_t rows) {
  if (input.isList() || input.isTuple()) {
    for (const c10::IValue& item : items_of(input, "")) require_rows(item, rows);
  } else if (input.isTensor() && input.toTensor().dim() > 0 &&
             std::cmp_not_equal(input.toTensor().size(0), rows)) {
    fail("call_mixed() was given ", rows, " handles, and an input of shape ",
         input.toTensor().sizes(), ". Give it a handle for each row.");
  }
}

bool HandleCore::is_inside_call() {
  return is_inside_pool();
}

void HandleCore::require_progress(const std::atomic<bool>& has_started) const {
  for (const Moment start = now(); is_inside_pool() && !has_started;) {
    if (seconds_between(start, now()) > 2) {
      fail("A pooled call or a training step waits for ", quote(entry_->model.name),
           ", which cannot start: it may need that one's memory or worker. Wait for the future "
           "after the call.");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void HandleCore::post(std::function<void()> task) const {
  const auto executor = entry_->executor.lock();
  if (!executor)
    fail("submit() needs the ModelPool, which is gone. Keep it, or call the handle directly.");
  // On the caller's stream, the inputs are ready for the call, and its result for the caller.
  executor->run(entry_.get(), entry_->model.concurrent,
                [task = std::move(task), stream = entry_->pool->route.compute_stream()] {
                  const c10::OptionalStreamGuard guard(stream);
                  task();
                });
}

bool HandleCore::prefetch() const {
  if (variant_)
    return HandleCore(entry_).prefetch() && HandleCore(variant_->ready()->block).prefetch();
  Pool& pool = *entry_->pool;
  PooledModel& model = entry_->model;
  Access access(*entry_);
  access.prepare();
  if (!pool.residency.can_fit(model) || !pool.residency.bring_in(model, false, access.lock()))
    return false;
  if (debug_mode()) bind_all(pool, model, access.lock());
  return true;
}

void HandleCore::pin() const {
  if (variant_) return HandleCore(variant_->ready()->block).pin();
  Pool& pool = *entry_->pool;
  PooledModel& model = entry_->model;
  const Request request(pool);
  Access access(*entry_);
  access.prepare();
  if (!pool.residency.can_fit(model) || !pool.residency.bring_in(model, true, access.lock())) {
    reject_size(pool, model, "it is to be pinned");
  }
  pool.residency.set_pinned(model, true);
  access.leave_pool();
  PoolLock lock(pool.mutex);
  const AtExit roll_back([&] {
    if (model.error) pool.residency.set_pinned(model, false);
  });
  for (const Region* region : model.weights->order()) pool.transfers.wait_for(model, *region, lock);
}

void HandleCore::unpin() const {
  if (variant_) return HandleCore(variant_->latest()->block).unpin();
  const std::scoped_lock lock(entry_->pool->mutex);
  entry_->pool->residency.set_pinned(entry_->model, false);
}

void HandleCore::evict() const {
  if (variant_) return HandleCore(variant_->latest()->block).evict();
  Access access(*entry_);
  if (entry_->model.is_lent)
    fail(quote(entry_->model.name), " is being trained, and so stays. Stop that task first.");
  entry_->pool->residency.set_pinned(entry_->model, false);
  entry_->pool->residency.evict(entry_->model, access.lock());
}

bool HandleCore::is_resident() const {
  if (variant_)
    return variant_->is_up_to_date() && HandleCore(variant_->latest()->block).is_resident() &&
           HandleCore(entry_).is_resident();
  const std::scoped_lock lock(entry_->pool->mutex);
  const PooledModel& model = entry_->model;
  return model.placed == model.regions() && model.pending == 0 && !model.error &&
         !model.replacement;
}

void HandleCore::replace(const std::filesystem::path& path, const LoadOptions& options) const {
  if (variant_ && (!options.strict || !options.key.empty() || !options.skip.empty() ||
                   options.rename || !options.transpose.empty() || options.only == Only::Frozen))
    fail("A variant is replaced as it was saved. Leave out the LoadOptions.");
  if (variant_) return variant_->replace(path);
  std::optional sources = entry_->model.weights->sources_in(path, options);
  const std::scoped_lock lock(entry_->pool->mutex);
  entry_->model.replacement.swap(sources);
}

void HandleCore::replace(const NamedTensors& tensors) const {
  if (variant_) return variant_->replace(tensors);
  const NoInterception hidden;
  std::optional sources = entry_->model.weights->sources_in(tensors);
  const std::scoped_lock lock(entry_->pool->mutex);
  entry_->model.replacement.swap(sources);
}

PoolStats HandleCore::stats() const {
  if (variant_) return HandleCore(variant_->latest()->block).stats();
  const std::scoped_lock lock(entry_->pool->mutex);
  PoolStats stats = entry_->model.stats;
  for (const Region* region : entry_->model.weights->order())
    stats.bytes_in_use += region->is_placed() ? region->room() / region->allocation->holders : 0;
  return stats;
}

int64_t HandleCore::bytes() const {
  if (variant_) return HandleCore(variant_->latest()->block).bytes();
  return entry_->model.weights->room();
}

LoadPlan HandleCore::plan() const {
  const std::scoped_lock lock(entry_->pool->mutex);
  return entry_->model.weights->plan();
}

void HandleCore::detach(at::Tensor& tensor) const {
  if (entry_->model.weights->find(tensor) != nullptr) tensor = tensor.clone();
}

void HandleCore::detach(c10::IValue& value) const {
  if (value.isTensor()) {
    detach(value.toTensor());
  } else if (value.isTuple()) {
    std::vector<c10::IValue> items = value.toTupleRef().elements().vec();
    detach(items);
    value = c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  } else if (value.isList()) {
    // Lists and dicts are copied, since they may be the module's own attributes.
    const List list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      detach(item);
      list.set(i, std::move(item));
    }
    value = list;
  } else if (value.isGenericDict()) {
    const Dict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) {
      c10::IValue item = entry.value();
      detach(item);
      entry.setValue(std::move(item));
    }
    value = dict;
  }
}

}  // namespace torchrig::detail
