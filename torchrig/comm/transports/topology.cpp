#include "torchrig/comm/transports/topology.h"

#include <future>
#include <map>

#include <ATen/ATen.h>

#include "torchrig/comm/transports/shared_memory.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

// The wait of a background thread. The thread that needs the result does the diagnosis.
class BackgroundWaiter : public Waiter {
 public:
  struct Failure : Error {
    Failure(const std::string& message, bool known) : Error(message), cause_known(known) {}
    bool cause_known;
  };

  BackgroundWaiter(const Call& call, const std::atomic<bool>& cancelled)
      : Waiter(call), cancelled_(cancelled) {}
  void still_waiting() override {
    if (cancelled_) give_up("cancelled");
  }
  [[noreturn]] void give_up(const std::string& message) override { throw Failure{message, true}; }
  [[noreturn]] void connection_lost(const std::string& symptom) override {
    throw Failure{symptom, false};
  }

 private:
  const std::atomic<bool>& cancelled_;
};

// The ranks on each rank's host, in order.
using Neighbours = std::vector<std::vector<int>>;

Neighbours neighbours_of(const std::vector<std::string>& hosts) {
  std::map<std::string, std::vector<int>> by_host;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) by_host[hosts[rank]].push_back(rank);
  Neighbours neighbours;
  for (const std::string& host : hosts) neighbours.push_back(by_host[host]);
  return neighbours;
}

// Reduces within each host first, so that a host sends one term in place of one for each rank.
// The other collectives carry each byte to every rank anyway, and use Gloo among all. A channel's
// sums run on threads of their own, each after the one before.
class TwoLevelTransport : public Transport {
 public:
  TwoLevelTransport(C10dTransport& gloo, std::vector<std::string> hosts,
                    std::unique_ptr<Transport> local, std::unique_ptr<Transport> leaders)
      : gloo_(gloo),
        hosts_(std::move(hosts)),
        neighbours_(neighbours_of(hosts_)),
        local_(std::move(local)),
        leaders_(std::move(leaders)) {}

  ~TwoLevelTransport() override {
    cancelled_ = true;
    if (last_.valid()) last_.wait();
  }

  std::string name() const override { return "shared memory within hosts, Gloo between them"; }

  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override {
    reduce(tensors, op, false, waiter);
  }
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override {
    gloo_.broadcast(tensors, root, waiter);
  }
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override {
    gloo_.all_gather(own, all, waiter);
  }
  void all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) override {
    gloo_.all_to_all(sent, received, waiter);
  }
  void reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                      Waiter& waiter) override {
    const std::vector<at::Tensor> flats = reduce_on_host(tensors, how.op, waiter);
    // On each host one rank speaks for a shard: its owner, or else the ranks there in rotation.
    const auto speaks_for = [&](int from, int to) {
      const std::vector<int>& host = neighbours_[from];
      return from == (host[0] == neighbours_[to][0] ? to : host[to % host.size()]);
    };
    gloo_.reduce_terms(flats, {between_hosts(how.op), how.compress}, speaks_for, visit, waiter);
  }
  void all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                         Waiter& waiter) override {
    gloo_.all_gather_shards(tensors, visit, waiter);
  }
  void agree(Waiter& waiter) override { gloo_.agree(waiter); }

  std::unique_ptr<Transport> open_channel(Waiter& waiter) override {
    auto channel = make_host_aware_transport(gloo_, hosts_, waiter);
    return channel ? std::move(channel) : gloo_.open_channel(waiter);
  }

  Completion start_sum(const at::Tensor& tensor, bool compress) override {
    last_ = std::async(std::launch::async, [this, flat = flat_view(tensor), compress,
                                            previous = last_]() mutable {
              if (previous.valid()) std::exchange(previous, {}).get();
              BackgroundWaiter waiter(Call("the gradient reduction", flat), cancelled_);
              reduce(std::exchange(flat, {}), Reduce::Sum, compress, waiter);
            }).share();
    return [done = last_](Waiter& waiter) {
      while (done.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready) {
        waiter.still_waiting();
      }
      try {
        done.get();
      } catch (const BackgroundWaiter::Failure& failure) {
        if (failure.cause_known) waiter.give_up(failure.what());
        waiter.connection_lost(failure.what());
      }
    };
  }

 private:
  // A mean is divided first, and is a sum from then on.
  static Reduce between_hosts(Reduce op) { return op == Reduce::Mean ? Reduce::Sum : op; }

  std::vector<at::Tensor> reduce_on_host(at::TensorList tensors, Reduce op, Waiter& waiter) {
    std::vector<at::Tensor> flats;
    for (const at::Tensor& tensor : tensors) flats.push_back(flat_view(tensor));
    if (op == Reduce::Mean) at::_foreach_div_(flats, static_cast<int64_t>(hosts_.size()));
    if (local_) local_->all_reduce(flats, between_hosts(op), waiter);
    return flats;
  }

  void reduce(at::TensorList tensors, Reduce op, bool compress, Waiter& waiter) {
    const std::vector<at::Tensor> flats = reduce_on_host(tensors, op, waiter);
    if (leaders_ && compress) {
      std::vector<Completion> sums;
      sums.reserve(flats.size());
      for (const at::Tensor& flat : flats) sums.push_back(leaders_->start_sum(flat, true));
      for (const Completion& sum : sums) sum(waiter);
    } else if (leaders_) {
      leaders_->all_reduce(flats, between_hosts(op), waiter);
    }
    if (local_) local_->broadcast(flats, 0, waiter);
  }

  C10dTransport& gloo_;
  std::vector<std::string> hosts_;
  Neighbours neighbours_;
  std::unique_ptr<Transport> local_;    // Null for a rank that is alone on its host.
  std::unique_ptr<Transport> leaders_;  // Null for all but the first rank of a host.
  std::atomic<bool> cancelled_ = false;
  std::shared_future<void> last_;
};

// Sharing is proved by opening the segment. Returns the first problem that any rank had.
std::string open_segment(C10dTransport& gloo, const BackendSpec& spec,
                         const std::vector<int>& members, int index,
                         std::unique_ptr<SharedSegment>& segment, Waiter& waiter) {
  std::vector<int> names;
  names.reserve(members.size());
  for (const int member : members) names.push_back(spec.world_ranks[member]);
  std::string problem;
  const auto open = [&](const std::string& ipc_handle) {
    try {
      if (members.size() > 1) segment = std::make_unique<SharedSegment>(names, index, ipc_handle);
    } catch (const Error& error) {
      problem = error.what();
    }
  };
  if (index == 0) open("");
  const auto ipc_handles =
      gather_text(gloo, spec.size, segment ? segment->ipc_handle() : "", waiter);
  if (index > 0) open(ipc_handles[members[0]]);
  for (const std::string& text : gather_text(gloo, spec.size, problem, waiter)) {
    if (!text.empty()) return text;
  }
  return {};
}

}  // namespace

std::vector<std::string> gather_text(Transport& transport, int ranks, const std::string& text,
                                     Waiter& waiter) {
  const at::Tensor lengths = at::empty({ranks}, at::kLong);
  transport.all_gather(at::tensor(static_cast<int64_t>(text.size())), lengths, waiter);
  const auto longest = lengths.max().item<int64_t>();
  std::string own = text;
  own.resize(longest);
  std::string all(longest * ranks, '\0');
  transport.all_gather(at::from_blob(own.data(), {longest}, at::kByte),
                       at::from_blob(all.data(), {ranks, longest}, at::kByte), waiter);
  std::vector<std::string> texts;
  texts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    texts.push_back(all.substr(rank * longest, lengths.data_ptr<int64_t>()[rank]));
  }
  return texts;
}

std::unique_ptr<Transport> make_host_aware_transport(C10dTransport& gloo,
                                                     const std::vector<std::string>& hosts,
                                                     Waiter& waiter) {
  BackendSpec spec = gloo.next_spec();
  const Neighbours neighbours = neighbours_of(hosts);
  // Hosts are numbered by their first ranks, so that the order of a sum is the same in every run.
  std::vector<int> first_ranks;
  for (int rank = 0; rank < spec.size; ++rank) {
    if (neighbours[rank][0] == rank) first_ranks.push_back(spec.world_ranks[rank]);
  }
  if (first_ranks.size() == hosts.size()) return nullptr;
  const std::vector<int>& members = neighbours[spec.rank];
  const auto index = static_cast<int>(std::ranges::find(members, spec.rank) - members.begin());

  std::unique_ptr<SharedSegment> segment;
  if (const auto problem = open_segment(gloo, spec, members, index, segment, waiter);
      !problem.empty()) {
    rank_zero_warn_once(
        concat("Falling back from shared memory to Gloo, which is slower: ", problem,
               ". Enlarge /dev/shm or set TORCHRIG_SHM_DIR; or set "
               "TORCHRIG_TRANSPORT=gloo to silence this."));
    return nullptr;
  }
  auto local = segment ? std::make_unique<SharedMemoryTransport>(std::move(segment)) : nullptr;
  if (first_ranks.size() == 1) return local;

  std::unique_ptr<Transport> leaders;
  if (index == 0) {
    const auto own = std::ranges::find(first_ranks, spec.world_ranks[spec.rank]);
    spec.rank = static_cast<int>(own - first_ranks.begin());
    spec.size = static_cast<int>(first_ranks.size());
    spec.world_ranks = std::move(first_ranks);
    leaders = std::make_unique<C10dTransport>(spec, waiter);
  }
  return std::make_unique<TwoLevelTransport>(gloo, hosts, std::move(local), std::move(leaders));
}

}  // namespace torchrig::detail
