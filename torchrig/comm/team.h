#pragma once

#include <functional>
#include <future>
#include <memory>

#include <c10/core/thread_pool.h>

#include "torchrig/comm/job.h"
#include "torchrig/comm/messenger.h"
#include "torchrig/comm/transports/c10d_transport.h"
#include "torchrig/comm/watch.h"

namespace torchrig::detail {

/// The state behind a Communicator: some ranks, their transports, and the Watch over their calls.
///
/// One of the program's threads calls it at a time. Started collectives run on its own thread, and
/// any other collective first waits for those, so a transport never has two callers. A team of one
/// has no transports but the device's that process_group() makes, and callers skip their
/// collectives.
class Team : public std::enable_shared_from_this<Team>, Immovable {
 public:
  /// A team that only talks needs neither shared memory nor the device's backend.
  enum class Transports : uint8_t { kAll, kOnlyGloo };

  /// Connects. Collective. A team keeps its parent alive, and through it the world.
  Team(std::shared_ptr<const Job> job, RendezvousInfo rendezvous, std::shared_ptr<Team> parent,
       Transports transports = Transports::kAll);
  ~Team();

  /// Collective. The new team has a store of its own, so it needs no rank outside it.
  std::shared_ptr<Team> split(int64_t color, Transports transports = Transports::kAll);

  int rank() const { return rendezvous_.rank; }
  int size() const { return static_cast<int>(rendezvous_.world_ranks.size()); }
  const std::vector<int>& world_ranks() const { return rendezvous_.world_ranks; }
  /// The team that this was split from, or null.
  const std::shared_ptr<Team>& parent() const { return parent_; }
  const Job& job() const { return *job_; }
  c10::intrusive_ptr<c10d::ProcessGroup> process_group();

  bool serves(at::Device device) const;
  /// Throws unless serves().
  Transport& transport(at::Device device) const;
  Watch& watch() const { return *watch_; }
  /// Throws if the team has failed.
  Messenger& messenger() const;

  /// Runs `body(transport, waiter)` as one watched call. With `check`, it first makes sure that
  /// all ranks are in the same call, which costs a message on a network.
  void run(const Call& call, at::Device device, bool check,
           const std::function<void(Transport&, Waiter&)>& body);

  /// Has `collective`, which may call run(), done in the background.
  std::shared_future<at::Tensor> start(std::function<at::Tensor()> collective);
  /// For started collectives on the job's accelerator.
  c10::Stream side_stream();

  /// As on Transport, through run(). Complex tensors are reduced as pairs of reals.
  void all_reduce(std::string_view what, at::TensorList tensors, Reduce op, bool check = false);
  void broadcast(std::string_view what, at::TensorList tensors, int root, bool check = false);
  at::Tensor all_gather(std::string_view what, const at::Tensor& own, bool check = false);
  std::vector<std::string> gather_text(std::string_view what, const std::string& text);

 private:
  void connect(Transports transports);
  RendezvousPoint open_rendezvous_point(const std::vector<int>& members);

  std::shared_ptr<Team> parent_;
  std::shared_ptr<const Job> job_;
  RendezvousInfo rendezvous_;
  std::unique_ptr<Watch> watch_;
  std::unique_ptr<C10dTransport> gloo_;
  std::unique_ptr<C10dTransport> on_device_;
  std::optional<c10::Stream> side_stream_;
  std::unique_ptr<Transport> host_aware_;
  std::unique_ptr<Messenger> messenger_;
  c10::intrusive_ptr<c10d::ProcessGroup> process_group_;
  /// One thread, made by the first start().
  std::unique_ptr<c10::ThreadPool> background_;
};

}  // namespace torchrig::detail
