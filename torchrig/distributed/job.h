#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "torchrig/cpu/tuning.h"
#include "torchrig/distributed/backends/c10d_transport.h"
#include "torchrig/distributed/join.h"
#include "torchrig/distributed/watch.h"
#include "torchrig/distributed/world.h"

namespace torchrig::detail {

class Replica;

/// The state behind World. Collectives come from one thread at a time.
class Job : Immovable {
 public:
  /// The job of this process, made if there is none.
  static std::shared_ptr<Job> join(const WorldOptions& options);
  /// Null if there is no World, or if it has one rank.
  static std::shared_ptr<Job> if_distributed();
  /// The same, but throws if a launcher started several ranks and there is no World.
  static std::shared_ptr<Job> for_call(const char* caller);

  /// The World's device, or the CPU if there is no World.
  static at::Device current_device();
  /// Whether the World's device is the CPU, or without a World whether there is no other.
  static bool works_on_cpu();

  explicit Job(const WorldOptions& options);
  ~Job();

  int rank() const { return info_.rank; }
  int size() const { return info_.size; }
  int local_rank() const { return info_.local_rank; }
  at::Device device() const { return device_; }
  std::string transport_name() const;
  c10::intrusive_ptr<c10d::ProcessGroup> process_group();

  bool serves(at::Device device) const;
  Transport& transport(at::Device device) const;

  /// Runs `body(transport, waiter)` as one watched call. With `check`, it first makes sure that
  /// all ranks are in the same call, which costs a message on a network.
  void run(const Call& call, at::Device device, bool check,
           const std::function<void(Transport&, Waiter&)>& body);

  /// As on Transport, unchecked. Complex tensors are reduced as pairs of reals.
  void all_reduce(std::string_view what, at::TensorList tensors, Reduce op, bool check = false);
  void broadcast(std::string_view what, at::TensorList tensors, int root, bool check = false);
  at::Tensor all_gather(std::string_view what, const at::Tensor& own, bool check = false);
  std::vector<std::string> gather_text(std::string_view what, const std::string& text);

  bool has_fast_kernels() const { return tuning_.options().fast_kernels; }

  /// During join(), tells the finished ranks what comes next. Returns the first active rank.
  int announce(Announcement::Kind kind, int64_t subject = 0) const;
  Joining* joining = nullptr;

  /// The wrapped models, in the order of their making, which is the same on all ranks.
  std::vector<std::weak_ptr<Replica>> replicas;
  std::vector<std::shared_ptr<Replica>> live_replicas() const;
  /// The parameters whose gradients a sharded optimizer reduces, and how many do.
  std::unordered_map<const void*, int> sharded;

 private:
  void connect(const WorldOptions& options);

  LaunchInfo info_;
  at::Device device_;
  CpuTuning tuning_;
  std::unique_ptr<Watch> watch_;
  std::unique_ptr<C10dTransport> gloo_;
  std::unique_ptr<C10dTransport> nccl_;
  std::unique_ptr<Transport> host_aware_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

/// The tensor itself, or its view as reals if it is complex.
at::Tensor as_real(const at::Tensor& tensor);

}  // namespace torchrig::detail
