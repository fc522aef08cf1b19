#include "torchrig/server/worker_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "torchrig/pool/pipeline.h"

// See Note [The front and a worker].
namespace torchrig::detail {
namespace {

// Starting LibTorch, or reading a program, from a slow disk.
constexpr auto kLongestStart = std::chrono::minutes(2);

std::vector<char*> c_strings(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Where the worker may read each region. While the order of use is being learned, it must ask for
// each. Of a model that streams, it may read only those that are held for it.
std::vector<int64_t> readable_places(PoolEntry& entry, const Pipeline* pipeline) {
  std::vector<int64_t> places;
  std::vector<Event> arrivals;
  {
    const std::scoped_lock lock(entry.pool->mutex);
    for (const Region& region : entry.model.weights->regions()) {
      const bool is_given = entry.pool->streaming == &entry.model
                                ? region.busy > 0
                                : region.bound || pipeline == nullptr || !pipeline->learns();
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

  exchange_->put(std::ssize(setup.libraries));
  for (const std::string& path : setup.libraries) exchange_->put(path);
  exchange_->put(setup.threads);
  exchange_->put(setup.arena.device.str());
  exchange_->put(setup.arena.bytes);
  exchange_->put(setup.arena.ipc_handle);
  exchange_->put(setup.arena.offset);
  start({theirs.get(), memory.get(), setup.arena.file ? setup.arena.file.get() : memory.get()});
  theirs = {};
  if (exchange_->receive(ServerClock::now() + kLongestStart) != Message::Done) {
    kill();
    ::waitpid(pid_, nullptr, 0);
    fail("A worker ended as it started. Its own message, if it had one, is above.");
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

void WorkerProcess::watch(const std::function<void()>& on_death) {
  pthread_mutex_t& life = exchange_->header().life;
  for (int result = ETIMEDOUT; result == ETIMEDOUT && is_alive_;) {
    const timespec limit{std::time(nullptr) + 2, 0};
    result = ::pthread_mutex_timedlock(&life, &limit);
    if (result == EOWNERDEAD) ::pthread_mutex_unlock(&life);
  }
  kill();
  on_death();
}

Message WorkerProcess::await(ServerClock::time_point deadline) {
  const Message reply = exchange_->receive(deadline, /*spins_for_us=*/150);
  if (reply != Message::None) return reply;
  const Exchange::Header& header = exchange_->header();
  const bool is_late = is_alive_ && ServerClock::now() >= deadline;
  kill();
  using enum WorkerLost::Cause;
  if (header.signal != 0) throw WorkerLost(Crashed, header.signal);
  throw WorkerLost(!header.has_started_run ? BeforeTheCall : is_late ? Hung : Killed, 0);
}

void WorkerProcess::throw_unless_done(Message reply) {
  if (reply == Message::Writes) throw WritesToItself();
  if (reply == Message::Done) return;
  const HttpStatus status = exchange_->take_number() == kBadRequest ? kBadRequest : kModelFailed;
  throw StatusError(status, exchange_->take_text());
}

void WorkerProcess::load(const std::shared_ptr<const RemoteModel>& model) {
  std::vector<int64_t> retired;
  std::erase_if(loaded_, [&](const auto& entry) {
    if (entry.second.expired()) retired.push_back(entry.first);
    return entry.second.expired();
  });
  exchange_->header().has_started_run = false;
  exchange_->begin_message();
  exchange_->put(retired);
  exchange_->put(model->id);
  exchange_->put(model->file.path.string());
  exchange_->put(model->file.trusts_native_code ? 1 : 0);
  exchange_->put(model->entry ? readable_places(*model->entry, nullptr) : std::vector<int64_t>());
  exchange_->send(Message::Load);
  const Message reply =
      await(ServerClock::now() + std::max<ServerClock::duration>(kLongestStart, setup_.timeout));
  // The worker opened the file by its name. If that was another by then, the next load drops it.
  loaded_[model->id].reset();
  model->file.require_unchanged();
  throw_unless_done(reply);
  loaded_[model->id] = model;
}

TensorsByName WorkerProcess::run(const std::shared_ptr<const RemoteModel>& model,
                                 const Tensors& inputs, bool may_write) {
  if (!has(*model)) load(model);
  const AtExit trim([&] { exchange_->trim(); });
  if (!model->entry) return run_in_pool(*model, inputs, may_write, nullptr);
  TensorsByName outputs;
  call_in_pool(*model->entry, [&](Pipeline* pipeline) {
    outputs = run_in_pool(*model, inputs, may_write, pipeline);
  });
  return outputs;
}

TensorsByName WorkerProcess::run_in_pool(const RemoteModel& model, const Tensors& inputs,
                                         bool may_write, Pipeline* pipeline) {
  PoolEntry* entry = model.entry.get();
  TensorsByName unnamed;
  for (const at::Tensor& input : inputs) unnamed.emplace_back("", input);
  exchange_->header().has_started_run = false;
  exchange_->begin_message();
  exchange_->put(model.id);
  exchange_->put(may_write ? 1 : 0);
  exchange_->put(pipeline != nullptr && pipeline->streams() ? 1 : 0);
  exchange_->put(entry != nullptr ? readable_places(*entry, pipeline) : std::vector<int64_t>());
  exchange_->put(unnamed);
  exchange_->send(Message::Run);

  const auto deadline = ServerClock::now() + setup_.timeout;
  std::vector<Region*> held;
  const AtExit let_go([&] {
    if (!held.empty()) pipeline->let_go(held);
  });
  std::exception_ptr error;
  Message reply{};
  while ((reply = await(deadline)) == Message::Need || reply == Message::Postpone) {
    try {
      if (pipeline == nullptr) fail("A worker asked for weights that it has.");
      std::vector<Region*> regions;
      for (const int64_t index : exchange_->take_numbers())
        regions.push_back(&entry->model.weights->regions().at(index));
      if (reply == Message::Need) {
        pipeline->let_go(std::exchange(held, regions));
        pipeline->hold(held);
      } else {
        pipeline->postpone(*regions.at(0));
      }
      exchange_->begin_message();
      exchange_->put(readable_places(*entry, pipeline));
      exchange_->send(Message::Places);
    } catch (const std::exception&) {
      error = std::current_exception();
      exchange_->send(Message::Failed);
    }
  }
  if (error) std::rethrow_exception(error);
  throw_unless_done(reply);
  return exchange_->take_tensors();
}

}  // namespace torchrig::detail
