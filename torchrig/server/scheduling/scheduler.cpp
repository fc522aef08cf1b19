#include "torchrig/server/scheduling/scheduler.h"

#include <ranges>

#include "torchrig/server/scheduling/padding.h"

// See Note [Fairness].
namespace torchrig::detail {
namespace {

constexpr size_t kMostRecentModels = 8;
// How long after its last request a model counts as in use, and is remembered.
constexpr std::chrono::seconds kInUse(1);
constexpr std::chrono::minutes kRemembered(1);

double count_elements(const Request& request) {
  int64_t elements = 0;
  for (const auto& input : request.inputs) elements += input.second.numel();
  return static_cast<double>(std::max({elements, rows_of(request.inputs), int64_t{1}}));
}

bool is_later_part(const Request& request) {
  return request.part && request.part->goes_on;
}

bool could_join(const Request& first, const Request& other) {
  return !other.runs_alone && other.method == first.method &&
         Padding::lets_join(first, first.inputs, other, other.inputs);
}

}  // namespace

void Scheduler::requeue(Model& model) {
  if (model.place) turns_.erase(*model.place);
  model.place.reset();
  if (!model.ready.empty()) model.place = turns_.emplace(model.virtual_time, &model);
}

void Scheduler::note_use(const Model& model) {
  if (!recent_.empty() && recent_.back() == &model) return;
  std::erase_if(recent_, [&](const Model* other) { return other->costs == model.costs; });
  if (recent_.size() == kMostRecentModels) recent_.erase(recent_.begin());
  recent_.push_back(&model);
}

void Scheduler::make_ready(std::optional<Request> request) {
  if (!request) return;
  Model& model = models_.at(request->model);
  const auto before = std::ranges::find_if(
      std::views::reverse(model.ready),
      [&](const Request& other) { return other.priority <= request->priority; });
  model.ready.insert(before.base(), std::move(*request));
  if (!model.place) {
    model.virtual_time = std::max(model.virtual_time, virtual_now_);
    requeue(model);
  }
  changed_.notify_one();
}

std::vector<std::pair<Request, StatusError>> Scheduler::add(Request request) {
  std::vector<std::pair<Request, StatusError>> refused;
  const std::scoped_lock lock(mutex_);
  const auto now = options_.now();
  if (now >= next_tidying_) tidy_at(now);
  Model& model = models_[request.model];
  model.last_use = now;
  note_use(model);

  // A step that has had its error for waiting too long makes way for its next try.
  const auto earlier = !request.step ? model.ready.end()
                                     : std::ranges::find_if(model.ready, [&](const Request& old) {
                                         return old.step && old.step->id == request.step->id &&
                                                old.responder->is_given_up();
                                       });
  if (earlier != model.ready.end()) {
    const Request& old = refused.emplace_back(std::move(*earlier), given_up()).first;
    model.ready.erase(earlier);
    --model.waiting;
    requeue(model);
    make_ready(sequences_.fail(old, Status::Unavailable, now));
  }
  if (model.waiting >= options_.max_queue) {
    model.waiting -= static_cast<int64_t>(std::erase_if(model.ready, [&](Request& old) {
      const bool goes = !old.step && old.responder->is_given_up();
      if (goes) refused.emplace_back(std::move(old), given_up());
      return goes;
    }));
    if (model.ready.empty()) requeue(model);
  }
  if (model.waiting >= options_.max_queue && !is_later_part(request) &&
      model.waiting - std::ranges::count_if(model.ready, is_later_part) >= options_.max_queue) {
    if (request.step) sequences_.skip(request);
    refused.emplace_back(std::move(request),
                         StatusError(Status::QueueFull, "The model has ", options_.max_queue,
                                     " requests waiting, which is the limit. Try again later."));
    return refused;
  }
  ++model.waiting;
  make_ready(request.step ? sequences_.enter(std::move(request), now) : std::move(request));
  return refused;
}

void Scheduler::put_back(Request request) {
  const std::scoped_lock lock(mutex_);
  Model& model = models_.at(request.model);
  ++model.waiting;
  model.ready.push_front(std::move(request));
  requeue(model);
  changed_.notify_all();
}

std::optional<Scheduler::Turn> Scheduler::take(int runner, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Model* model = nullptr;
  std::list<Request>::iterator first;
  const auto has_request = [&](const Turns::value_type& turn) {
    model = turn.second;
    if (model->has_one_runner && model->running > 0) return false;
    first = std::ranges::find_if(model->ready, [&](const Request& each) {
      return each.runner < 0 || each.runner == runner;
    });
    return first != model->ready.end();
  };
  if (!changed_.wait(lock, stop, [&] { return std::ranges::any_of(turns_, has_request); }))
    return std::nullopt;
  std::string name = first->model;
  // Charged now, so that another runner does not take the same model for being behind.
  Turn turn{std::move(*first), std::move(name), options_.now(), model->last_turn};
  model->ready.erase(first);
  --model->waiting;
  ++model->running;
  ++running_;
  virtual_now_ = std::max(virtual_now_, model->virtual_time);
  model->virtual_time += turn.charged;
  requeue(*model);
  if (!turns_.empty()) changed_.notify_one();
  return turn;
}

Seconds Scheduler::time_for_batch(const Model& model, const Cost& cost) const {
  const Seconds limit = options_.call_limit;
  // Past two calls' time, a larger batch gains little, and a model that is seldom used would wait.
  Seconds most = std::min(limit / 4, std::max(limit / 100, 2 * cost.shortest));
  const auto now = options_.now();
  for (const Model* other : recent_) {
    if (other->costs == model.costs || (other->waiting == 0 && now - other->last_use > kInUse))
      continue;
    Seconds its_call = other->costs->empty() ? Seconds() : limit;
    for (const auto& entry : *other->costs) its_call = std::min(its_call, entry.second.for_request);
    most = std::min(most, std::max(limit / 1000, 4 * its_call));
  }
  return most;
}

int64_t Scheduler::add_requests(Model& model, const std::string& version,
                                std::vector<Request>& batch, int64_t most_rows) {
  const auto cost = model.costs->find(batch[0].method);
  if (model.ready.empty() || batch[0].runs_alone || cost == model.costs->end()) return 0;
  const Seconds time = time_for_batch(model, cost->second);
  int64_t rows = 0;
  double elements = 0;
  Padding padding;
  for (const Request& request : batch) {
    padding.add(request);
    rows += rows_of(request.inputs);
    elements += count_elements(request);
  }
  const int64_t rows_before = rows;
  model.waiting -= static_cast<int64_t>(std::erase_if(model.ready, [&](Request& other) {
    if (rows >= most_rows || other.version != version || !could_join(batch[0], other) ||
        rows + rows_of(other.inputs) > most_rows || !padding.has_room_for(other) ||
        (elements + count_elements(other)) * cost->second.for_element > time)
      return false;
    rows += rows_of(other.inputs);
    elements += count_elements(other);
    padding.add(other);
    batch.push_back(std::move(other));
    return true;
  }));
  if (model.ready.empty()) requeue(model);
  return rows - rows_before;
}

void Scheduler::fill(std::vector<Request>& batch, int64_t most_rows) {
  const std::scoped_lock lock(mutex_);
  add_requests(models_.at(batch[0].model), std::string(batch[0].version), batch, most_rows);
}

std::vector<Scheduler::Waiting> Scheduler::waiting_beside(const Request& first) const {
  constexpr size_t kMostLookedAt = 256;
  std::vector<Waiting> all;
  const std::scoped_lock lock(mutex_);
  for (auto next = turns_.begin(); next != turns_.end() && all.size() < kMostLookedAt; ++next) {
    const std::list<Request>& ready = next->second->ready;
    if (ready.front().model == first.model) continue;
    const auto joining =
        std::ranges::find_if(ready, [&](const Request& other) { return could_join(first, other); });
    const Request& request = joining != ready.end() ? *joining : ready.front();
    all.push_back({request.model, request.version, joining != ready.end() && !first.runs_alone});
  }
  return all;
}

void Scheduler::join_family(const std::string& variant, const std::string& base) {
  const std::scoped_lock lock(mutex_);
  const auto found = models_.find(variant);
  if (found == models_.end()) return;
  Model& own = found->second;
  Model& of_base = models_[base];
  of_base.last_use = std::max(of_base.last_use, own.last_use);
  if (own.costs == of_base.costs) return;
  own.costs = of_base.costs;
  note_use(own);
}

void Scheduler::take_along(Turn& turn, std::vector<Request>& batch, int64_t most_rows,
                           std::span<const Waiting> others) {
  int64_t own_rows = 0;
  for (const Request& request : batch) own_rows += rows_of(request.inputs);
  const std::scoped_lock lock(mutex_);
  for (const Waiting& other : others) {
    const auto found = models_.find(other.model);
    if (found == models_.end()) continue;
    const int64_t most = std::min(most_rows, other.most_rows);
    const int64_t rows = add_requests(found->second, other.version, batch, most);
    if (rows == 0) continue;
    most_rows = most;
    ++found->second.running;
    turn.rows.emplace_back(other.model, rows);
  }
  if (!turn.rows.empty()) turn.rows.emplace_back(turn.model, own_rows);
}

void Scheduler::record_call(std::span<const Request* const> batch, ServerClock::duration time) {
  double elements = 0;
  for (const Request* request : batch) elements += count_elements(*request);
  const std::scoped_lock lock(mutex_);
  Cost& cost = models_.at(batch[0]->model)
                   .costs->try_emplace(batch[0]->method, Cost{{}, {}, time})
                   .first->second;
  cost = {Seconds(time) / elements, Seconds(time) / batch.size(),
          std::min<Seconds>(cost.shortest, time)};
}

void Scheduler::keep_to_one_runner(const std::string& model) {
  const std::scoped_lock lock(mutex_);
  models_.at(model).has_one_runner = true;
}

void Scheduler::end(const Turn& turn) {
  const std::scoped_lock lock(mutex_);
  Model& model = models_.at(turn.model);
  model.last_use = options_.now();
  model.last_turn = model.last_use - turn.start;
  int64_t all_rows = 0;
  for (const auto& entry : turn.rows) all_rows += entry.second;
  const Seconds for_row = model.last_turn / std::max<int64_t>(all_rows, 1);
  for (const auto& [name, rows] : turn.rows) {
    Model& each = models_.at(name);
    each.last_use = model.last_use;
    each.last_turn = for_row * rows;
    if (&each == &model) continue;
    each.virtual_time += each.last_turn;
    --each.running;
    requeue(each);
  }
  model.virtual_time += model.last_turn - turn.charged;
  --model.running;
  requeue(model);
  // Time that no other model wanted is not owed.
  if (--running_ == 0 && turns_.empty()) virtual_now_ = std::max(virtual_now_, model.virtual_time);
  if (model.has_one_runner && model.place) changed_.notify_one();
}

void Scheduler::make_room(const Request& step, int64_t state_bytes) {
  const std::scoped_lock lock(mutex_);
  sequences_.make_room(step, state_bytes);
}

void Scheduler::advance(const Request& step, std::shared_ptr<const SequenceState> state) {
  const std::scoped_lock lock(mutex_);
  make_ready(sequences_.advance(step, std::move(state), options_.now()));
}

void Scheduler::fail_step(const Request& step, Status status) {
  const std::scoped_lock lock(mutex_);
  make_ready(sequences_.fail(step, status, options_.now()));
}

void Scheduler::tidy() {
  const std::scoped_lock lock(mutex_);
  if (const auto now = options_.now(); now >= next_tidying_) tidy_at(now);
}

void Scheduler::tidy_at(ServerClock::time_point now) {
  next_tidying_ = now + std::chrono::seconds(1);
  sequences_.end_idle_ones(now);
  std::erase_if(models_, [&](const auto& entry) {
    const Model& model = entry.second;
    const bool goes =
        model.waiting == 0 && model.running == 0 && now - model.last_use > kRemembered;
    if (goes) std::erase(recent_, &model);
    return goes;
  });
}

std::map<std::string, Scheduler::Load> Scheduler::loads() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Load> all;
  for (const auto& [name, model] : models_) all[name].waiting = model.waiting;
  for (const auto& [name, usage] : sequences_.usage_by_model()) all[name].sequences = usage;
  return all;
}

}  // namespace torchrig::detail
