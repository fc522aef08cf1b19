#include "torchrig/comm/rendezvous.h"

#include <map>
#include <numeric>
#include <random>

#include <c10/util/Synchronized.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "torchrig/comm/sockets.h"
#include "torchrig/core/threads.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

c10::Synchronized<std::map<int, Descriptor>>& reserved_listeners() {
  static auto& listeners = *new c10::Synchronized<std::map<int, Descriptor>>;
  return listeners;
}

Descriptor listener_for(const LaunchInfo& info) {
  auto reserved = reserved_listeners().withLock([&](auto& all) { return all.extract(info.port); });
  return reserved ? std::move(reserved.mapped()) : listen_for_ranks(info.address, info.port);
}

// One rank's part in the start of a job. It runs on a thread that can be abandoned.
//
// torchrun keeps one store through restarts, so keys of dead attempts may be in it. Each rank says
// hello with a random word; rank 0 answers that word with the prefix for this attempt.
class Rendezvous {
 public:
  Rendezvous(LaunchInfo info, std::chrono::milliseconds timeout)
      : info_(std::move(info)), timeout_(timeout), deadline_(Clock::now() + timeout) {}

  RendezvousInfo run() {
    RendezvousPoint point = reach_store();
    root_ = point.store;
    const std::string prefix = info_.rank == 0 ? random_word() : ask_for_prefix();
    store_ = c10::make_intrusive<c10d::PrefixStore>("torchrig/" + prefix, root_);
    if (store_->add(concat("claim/", info_.rank), 1) > 1) {
      fail_everywhere(Error::Kind::Usage,
                      concat("Two processes have RANK=", info_.rank, ". Give each its own."));
    }
    point.store = store_;
    const std::string& rank_zero = is_loopback(info_.address) ? info_.address : point.address;
    RendezvousInfo rendezvous{
        info_.rank, std::vector<int>(info_.size), {}, own_address_towards(rank_zero), point};
    std::iota(rendezvous.world_ranks.begin(), rendezvous.world_ranks.end(), 0);
    store_->set(card(info_.rank),
                concat(info_.size, ' ', host_identity(), ' ', rendezvous.own_address));
    for (const std::string& text : wait_for_cards(prefix)) {
      std::string size;
      std::string address;
      std::istringstream(text) >> size >> rendezvous.hosts.emplace_back() >> address;
      // A host's own name often resolves to loopback, which the other hosts cannot use.
      if (is_loopback(rendezvous.own_address) && !is_loopback(address)) {
        rendezvous.own_address = own_address_towards(address);
      }
    }
    return rendezvous;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static std::string card(int rank) { return concat("card/", rank); }
  static std::string hello(int rank) { return concat("torchrig/hello/", rank); }
  static std::string random_word() {
    std::random_device entropy;
    return concat(entropy(), '-', entropy());
  }

  // False once the time is up. A long wait says once what it is for.
  bool pause(const std::string& awaited) {
    if (Clock::now() > notice_time_) {
      notice_time_ = Clock::time_point::max();
      warn(concat("Rank ", info_.rank, " of a job from ", info_.launcher,
                  "'s variables is waiting for ", awaited, ". It gives up", waited(), '.'));
    }
    std::this_thread::sleep_for(pause_);
    pause_ = std::min(pause_ * 5 / 4, std::chrono::microseconds(200'000));
    return Clock::now() < deadline_;
  }

  std::string waited() const {
    return concat(" within ", std::chrono::duration<double>(timeout_).count(), " s");
  }

  RendezvousPoint reach_store() {
    // The last one is kept, so that a later World at the same address does not race for the port.
    static auto& last = *new c10::Synchronized<std::pair<std::string, RendezvousPoint>>;
    const std::string key = concat(info_.address, ':', info_.port);
    RendezvousPoint point = last.withLock([&](auto& kept) {
      if (kept.first != key) kept = {};
      return kept.second;
    });
    if (point.store) return point;
    const bool serves = info_.rank == 0 && !info_.launcher_hosts_store;
    Descriptor listener = serves ? listener_for(info_) : Descriptor();
    // TCPStore's own retries are slow, and print a backtrace each. A cluster may name a host only
    // once it has started, so a name that does not resolve is tried again too.
    Reach reach;
    while (!(reach = try_connect(info_.address, info_.port, std::chrono::seconds(1)))
                .problem.empty()) {
      const std::string target = "rank 0 at " + key;
      if (!pause(concat(target, " (", reach.problem, ')'))) {
        fail_as(Error::Kind::Communication, "Rank ", info_.rank, " could not reach ", target,
                waited(), " (", reach.problem,
                "). Check that rank 0 has started, and MASTER_ADDR and MASTER_PORT.");
      }
    }
    point = {open_store(reach.numeric_address, info_.port, std::move(listener), timeout_),
             reach.numeric_address, info_.port,
             concat(info_.launcher_hosts_store ? "the launcher's store" : "rank 0", " at ",
                    info_.address),
             serves};
    last.withLock([&](auto& kept) { kept = {key, point}; });
    return point;
  }

  std::string ask_for_prefix() {
    const std::string word = random_word();
    while (!root_->check({"torchrig/answer/" + word})) {
      root_->set(hello(info_.rank), word);
      if (!pause("rank 0 to admit it")) {
        fail_as(Error::Kind::Communication, "Rank 0 did not admit rank ", info_.rank, waited(),
                ". Check that it has started, and that WORLD_SIZE is the same on all ranks.");
      }
    }
    return root_->get_to_str("torchrig/answer/" + word);
  }

  std::vector<std::string> wait_for_cards(const std::string& prefix) {
    std::vector<std::string> cards(info_.size);
    while (true) {
      if (store_->check({"error"}))
        fail_as(Error::Kind::Communication, store_->get_to_str("error"));
      std::vector<int> missing;
      for (int rank = 0; rank < info_.size; ++rank) {
        if (info_.rank == 0 && root_->check({hello(rank)})) {
          root_->set("torchrig/answer/" + root_->get_to_str(hello(rank)), prefix);
        }
        if (cards[rank].empty() && !read_card(rank, cards[rank])) missing.push_back(rank);
      }
      if (missing.empty()) return cards;
      if (!pause(name_ranks(missing))) {
        fail_everywhere(Error::Kind::Communication,
                        concat("The job of ", info_.size,
                               " ranks did not start: ", name_ranks(missing), " did not join",
                               waited(), ". Check that all ranks start, or raise TORCHRIG_TIMEOUT.",
                               is_loopback(info_.address)
                                   ? " Other hosts cannot join while MASTER_ADDR is loopback here."
                                   : ""));
      }
    }
  }

  bool read_card(int rank, std::string& text) {
    if (!store_->check({card(rank)})) return false;
    text = store_->get_to_str(card(rank));
    if (const int size = std::stoi(text); size != info_.size) {
      fail_everywhere(Error::Kind::Usage,
                      concat("WORLD_SIZE is ", info_.size, " on rank ", info_.rank, ", but ", size,
                             " on rank ", rank, ". Make it the same everywhere."));
    }
    return true;
  }

  [[noreturn]] void fail_everywhere(Error::Kind kind, const std::string& message) {
    store_->set("error", message);
    // The others must read it before the store goes down with rank 0.
    if (info_.rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    fail_as(kind, message);
  }

  LaunchInfo info_;
  std::chrono::milliseconds timeout_;
  Clock::time_point deadline_;
  Clock::time_point notice_time_ = Clock::now() + std::chrono::seconds(10);
  std::chrono::microseconds pause_{1000};
  StorePtr root_;
  StorePtr store_;
};

}  // namespace

int reserve_port(const std::string& address) {
  Descriptor listener = listen_for_ranks(address, 0);
  const int port = port_of(listener);
  reserved_listeners().withLock([&](auto& all) { all.emplace(port, std::move(listener)); });
  return port;
}

RendezvousInfo run_rendezvous(const LaunchInfo& info, std::chrono::milliseconds timeout) {
  auto rendezvous = start_abandonable([info, timeout] { return Rendezvous(info, timeout).run(); });
  std::string why = "no answer";
  try {
    if (rendezvous.wait_for(timeout + std::chrono::seconds(3)) == std::future_status::ready) {
      return rendezvous.get();
    }
  } catch (const c10::Error& error) {
    why = reason(error);
  }
  fail_as(Error::Kind::Communication, "Rank ", info.rank, " failed to join the job at ",
          info.address, ':', info.port, " (", why,
          "). Rank 0 has ended or is stopped, or another program uses that MASTER_PORT.");
}

StorePtr open_store(const std::string& address, int port, Descriptor listener,
                    std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(port),
                                .isServer = static_cast<bool>(listener),
                                .waitWorkers = false,
                                .timeout = timeout};
  if (listener) options.masterListenFd = listener.release();
  return c10::make_intrusive<c10d::TCPStore>(address, options);
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(std::to_string(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + comma_list(names, 16);
}

}  // namespace torchrig::detail
