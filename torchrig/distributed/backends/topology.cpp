#include "torchrig/distributed/backends/topology.h"

#include <future>
#include <map>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"
#include "torchrig/distributed/backends/shared_memory.h"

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

// Reduces within each host, then among one rank of each host, which passes the result on.
// The other collectives carry each byte to every rank anyway, and use Gloo among all.
class TwoLevelTransport : public Transport {
 public:
  TwoLevelTransport(C10dTransport& gloo, std::vector<std::string> hosts,
                    std::unique_ptr<Transport> local, std::unique_ptr<Transport> leaders)
      : gloo_(gloo),
        hosts_(std::move(hosts)),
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
  void exchange_shares(at::TensorList reduced, at::TensorList gathered, bool compress,
                       const ShareVisitor& visit, Waiter& waiter) override {
    if (!reduced.empty()) reduce(reduced, Reduce::Mean, compress, waiter);
    gloo_.exchange_shares({}, gathered, false, visit, waiter);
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
  void reduce(at::TensorList tensors, Reduce op, bool compress, Waiter& waiter) {
    std::vector<at::Tensor> flats;
    for (const at::Tensor& tensor : tensors) flats.push_back(flat_view(tensor));
    if (op == Reduce::Mean) at::_foreach_div_(flats, static_cast<int64_t>(hosts_.size()));
    const Reduce step = op == Reduce::Mean ? Reduce::Sum : op;
    if (local_) local_->all_reduce(flats, step, waiter);
    if (leaders_ && compress) {
      std::vector<Completion> sums;
      sums.reserve(flats.size());
      for (const at::Tensor& flat : flats) sums.push_back(leaders_->start_sum(flat, true));
      for (const Completion& sum : sums) sum(waiter);
    } else if (leaders_) {
      leaders_->all_reduce(flats, step, waiter);
    }
    if (local_) local_->broadcast(flats, 0, waiter);
  }

  C10dTransport& gloo_;
  std::vector<std::string> hosts_;
  std::unique_ptr<Transport> local_;    // Null for a rank that is alone on its host.
  std::unique_ptr<Transport> leaders_;  // Null for all but the first rank of a host.
  std::atomic<bool> cancelled_ = false;
  std::shared_future<void> last_;
};

// Sharing is proved by opening the segment. Returns the first problem that any rank had.
std::string open_segment(C10dTransport& gloo, int ranks, const std::vector<int>& members, int index,
                         std::unique_ptr<SharedSegment>& segment, Waiter& waiter) {
  std::string problem;
  const auto open = [&](const std::string& ticket) {
    try {
      if (members.size() > 1) segment = std::make_unique<SharedSegment>(members, index, ticket);
    } catch (const Error& error) {
      problem = error.what();
    }
  };
  if (index == 0) open("");
  const auto tickets = gather_text(gloo, ranks, segment ? segment->ticket() : "", waiter);
  if (index > 0) open(tickets[members[0]]);
  for (const std::string& text : gather_text(gloo, ranks, problem, waiter)) {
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
  GroupSpec spec = gloo.next_spec();
  std::map<std::string, std::vector<int>> by_host;
  for (int rank = 0; rank < spec.size; ++rank) by_host[hosts[rank]].push_back(rank);
  if (by_host.size() == hosts.size()) return nullptr;
  const std::vector<int>& members = by_host[hosts[spec.rank]];
  const auto index = static_cast<int>(std::ranges::find(members, spec.rank) - members.begin());

  std::unique_ptr<SharedSegment> segment;
  if (const auto problem = open_segment(gloo, spec.size, members, index, segment, waiter);
      !problem.empty()) {
    rank_zero_warn_once(
        concat("Falling back from shared memory to Gloo, which is slower: ", problem,
               ". Enlarge /dev/shm or set TORCHRIG_SHM_DIR; or set "
               "TORCHRIG_TRANSPORT=gloo to silence this."));
    return nullptr;
  }
  auto local = segment ? std::make_unique<SharedMemoryTransport>(std::move(segment)) : nullptr;
  if (by_host.size() == 1) return local;

  std::unique_ptr<Transport> leaders;
  if (index == 0) {
    // Hosts are numbered by their first ranks, so that the order of a sum is the same in every run.
    const int own_rank = spec.rank;
    spec.rank = static_cast<int>(std::ranges::count_if(
        by_host, [&](const auto& host) { return host.second[0] < own_rank; }));
    spec.size = static_cast<int>(by_host.size());
    leaders = std::make_unique<C10dTransport>(spec, at::kCPU, waiter);
  }
  return std::make_unique<TwoLevelTransport>(gloo, hosts, std::move(local), std::move(leaders));
}

}  // namespace torchrig::detail
