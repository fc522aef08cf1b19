#include "torchrig/server/workers/worker_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "torchrig/pool/local_weights.h"

// See Note [The front and a worker].
namespace torchrig::detail {
namespace {

// Starting LibTorch, or reading a program, from a slow disk.
constexpr auto kLongestStart = std::chrono::minutes(2);

// How often a worker is looked at, to see whether it has been stopped.
constexpr auto kWatchPeriod = std::chrono::milliseconds(100);

message::Done require_done(message::Any reply) {
  if (auto* done = std::get_if<message::Done>(&reply)) return std::move(*done);
  if (std::holds_alternative<message::Writes>(reply)) throw WritesToItself();
  const auto& [status, text] = std::get<message::Failed>(reply);
  throw StatusError(
      status == Status::Ok || status > Status::Unavailable ? Status::ModelFailed : status, text);
}

std::vector<char*> c_strings(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Where the worker may read each region. While the order of use is being learned, it must ask for
// each. Of a model that streams, it may read only those that are held for it.
std::vector<int64_t> readable_places(PoolEntry& entry, const LocalWeights* arriving) {
  std::vector<int64_t> places;
  std::vector<Event> arrivals;
  {
    const std::scoped_lock lock(entry.pool->mutex);
    for (const Region& region : entry.model.weights->regions()) {
      const bool is_given = entry.pool->streaming == &entry.model
                                ? region.busy > 0
                                : region.bound || arriving == nullptr || !arriving->learns();
      const bool is_readable = is_given && region.pending == 0 && !entry.model.error;
      places.push_back(is_readable ? region.offset : -1);
      if (is_readable && region.arrival) arrivals.push_back(region.arrival);
    }
  }
  std::ranges::for_each(arrivals, wait_on_host);
  return places;
}

}  // namespace

WorkerProcess::WorkerProcess(const WorkerSetup& setup, std::function<void()> on_death)
    : setup_(setup) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail("Cannot start a worker: ", SystemCause(), '.');
  Descriptor ours(ends[0]);
  Descriptor theirs(ends[1]);
  const Descriptor memory = memory_file("torchrig-exchange", Exchange::kBytes);
  exchange_ = std::make_unique<Exchange>(std::move(ours), memory.get());
  pthread_mutexattr_t robust{};
  ::pthread_mutexattr_init(&robust);
  ::pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&exchange_->header().life, &robust);

  exchange_->send(message::Setup{setup.libraries, setup.threads, setup.arena.device.str(),
                                 setup.arena.bytes, setup.arena.ipc_handle, setup.arena.offset,
                                 setup.most_output_bytes});
  start({theirs.get(), memory.get(), setup.arena.file ? setup.arena.file.get() : memory.get()});
  theirs = {};
  for (const auto end = ServerClock::now() + kLongestStart;;) {
    const auto next_look = ServerClock::now() + kWatchPeriod;
    if (exchange_->receive(next_look)) break;
    if (ServerClock::now() >= next_look && next_look < end && !stays_stopped()) continue;
    kill();
    ::waitpid(pid_, nullptr, 0);
    fail("A worker ended or was stopped as it started. Its own message, if it had one, is above.");
  }
  watcher_ = std::jthread([this, on_death = std::move(on_death)] { watch(on_death); });
}

void WorkerProcess::start(const std::vector<int>& descriptors) {
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  const AtExit release([&] { ::posix_spawn_file_actions_destroy(&actions); });
  // From numbers above those that they get, so that none is overwritten before it is copied.
  std::vector<Descriptor> copies;
  for (const int descriptor : descriptors) {
    copies.emplace_back(::fcntl(descriptor, F_DUPFD_CLOEXEC, kWorkerArena + 1));
    ::posix_spawn_file_actions_adddup2(&actions, copies.back().get(),
                                       kWorkerSocket + static_cast<int>(copies.size()) - 1);
  }
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable)
    variables.emplace_back(*variable);
  // Between calls, OpenMP's threads would spin on the cores that the front needs. The user's come
  // first.
  variables.insert(variables.end(), {"KMP_BLOCKTIME=1", "GOMP_SPINCOUNT=10000"});
  const int error = ::posix_spawn(&pid_, "/proc/self/exe", &actions, nullptr,
                                  c_strings(setup_.command).data(), c_strings(variables).data());
  if (error != 0) fail("Cannot start a worker: ", std::strerror(error), '.');
}

WorkerProcess::~WorkerProcess() {
  kill();
  watcher_.join();
  while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void WorkerProcess::kill() {
  is_alive_ = false;
  ::kill(pid_, SIGKILL);
  exchange_->hang_up();
}

// Not at the first look: Ctrl-Z and `fg` stop and continue the front too, a moment apart.
bool WorkerProcess::stays_stopped() {
  siginfo_t info{};
  const bool is_stopped =
      ::waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
  times_found_stopped_ = is_stopped ? times_found_stopped_ + 1 : 0;
  return times_found_stopped_ >= 3;
}

void WorkerProcess::watch(const std::function<void()>& on_death) {
  pthread_mutex_t& life = exchange_->header().life;
  for (int result = ETIMEDOUT; result == ETIMEDOUT && is_alive_ && !stays_stopped();) {
    const std::chrono::nanoseconds end =
        (std::chrono::system_clock::now() + kWatchPeriod).time_since_epoch();
    const timespec limit{end / std::chrono::seconds(1), (end % std::chrono::seconds(1)).count()};
    result = ::pthread_mutex_timedlock(&life, &limit);
    if (result == EOWNERDEAD) ::pthread_mutex_unlock(&life);
  }
  kill();
  on_death();
}

message::Any WorkerProcess::await(ServerClock::time_point deadline, bool is_loading) {
  try {
    if (auto reply = exchange_->receive(deadline, /*spins_for_us=*/150)) return std::move(*reply);
  } catch (const std::exception&) {
    // It may be waiting for an answer to what could not be read.
    kill();
    throw;
  }
  const Exchange::Header& header = exchange_->header();
  const bool is_late = is_alive_ && ServerClock::now() >= deadline;
  kill();
  using enum WorkerLost::Cause;
  const auto cause = !header.has_started  ? BeforeTheCall
                     : is_loading         ? Loading
                     : header.signal != 0 ? Crashed
                     : is_late            ? Hung
                                          : Killed;
  throw WorkerLost(cause, header.signal);
}

bool WorkerProcess::has(const RemoteModel& model) const {
  const std::scoped_lock lock(listing_);
  const auto found = loaded_.find(model.id);
  return found != loaded_.end() && !found->second.expired();
}

void WorkerProcess::load(const std::shared_ptr<const RemoteModel>& model) {
  const std::scoped_lock lock(working_);
  if (has(*model)) return;
  message::Load order{{}, model->id, model->file.path, model->file.kind, {}};
  if (model->entry) order.places = readable_places(*model->entry, nullptr);
  {
    const std::scoped_lock listing(listing_);
    std::erase_if(loaded_, [&](const auto& entry) {
      if (entry.second.expired()) order.retired.push_back(entry.first);
      return entry.second.expired();
    });
    // The worker opens the file by its name. If that is another by then, the next load drops it.
    loaded_[model->id].reset();
  }
  exchange_->header().has_started = false;
  exchange_->send(std::move(order));
  message::Any reply =
      await(ServerClock::now() + std::max<ServerClock::duration>(kLongestStart, setup_.timeout),
            /*is_loading=*/true);
  model->file.require_unchanged();
  require_done(std::move(reply));
  const std::scoped_lock listing(listing_);
  loaded_[model->id] = model;
}

Outcome WorkerProcess::run(const std::shared_ptr<const RemoteModel>& model, message::Run order,
                           std::span<const VariantRows> variants) {
  const std::scoped_lock lock(working_);
  load(model);
  const AtExit trim([&] { exchange_->trim(); });
  order.model = model->id;
  if (!model->entry) return run_in_pool(*model, std::move(order), nullptr);
  Outcome outcome;
  call_with_variants(*model->entry, variants, [&](LocalWeights* arriving, auto& held) {
    order.variants = std::move(held);
    for (HeldRows& rows : order.variants) {
      if (!rows.own.defined()) rows.own = at::empty({0}, at::kByte);
    }
    order.streams = arriving != nullptr && arriving->streams();
    order.places = readable_places(*model->entry, arriving);
    outcome = run_in_pool(*model, std::move(order), arriving);
  });
  return outcome;
}

Outcome WorkerProcess::run_in_pool(const RemoteModel& model, message::Run order,
                                   LocalWeights* arriving) {
  exchange_->header().has_started = false;
  exchange_->send(std::move(order));
  // It moves on by each wait for weights, which is not the model's time.
  auto start = ServerClock::now();
  std::vector<Region*> held;
  const AtExit let_go([&] {
    if (!held.empty()) arriving->let_go(held);
  });
  for (std::exception_ptr error;;) {
    message::Any reply = await(start + setup_.timeout, /*is_loading=*/false);
    const auto asked = ServerClock::now();
    const auto* need = std::get_if<message::Need>(&reply);
    const auto* postpone = std::get_if<message::Postpone>(&reply);
    if (need == nullptr && postpone == nullptr) {
      if (error) std::rethrow_exception(error);
      auto [outputs, own_state] = require_done(std::move(reply));
      return {std::move(outputs), std::move(own_state), asked - start};
    }
    try {
      if (arriving == nullptr) fail("A worker asked for weights that it has.");
      std::deque<Region>& all = model.entry->model.weights->regions();
      if (need != nullptr) {
        std::vector<Region*> regions;
        regions.reserve(need->regions.size());
        for (const int64_t index : need->regions) regions.push_back(&all.at(index));
        arriving->let_go(std::exchange(held, regions));
        arriving->hold(held);
      } else {
        arriving->postpone(all.at(postpone->region));
      }
      exchange_->send(message::Places{readable_places(*model.entry, arriving)});
    } catch (const std::exception&) {
      error = std::current_exception();
      exchange_->send(message::Failed());
    }
    start += ServerClock::now() - asked;
  }
}

}  // namespace torchrig::detail
