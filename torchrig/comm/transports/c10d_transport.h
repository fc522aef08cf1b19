#pragma once

#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/comm/transports/transport.h"

namespace torchrig::detail {

/// Collectives on a c10d backend. By itself that is Gloo, whose calls the host waits for.
class C10dTransport : public Transport {
 public:
  /// Collective.
  C10dTransport(BackendSpec spec, Waiter& waiter);
  ~C10dTransport() override;

  const BackendPtr& backend() const { return backend_; }
  const c10::intrusive_ptr<c10d::Store>& store() const { return spec_.store; }
  /// The same ranks, with keys of their own in the store. Every rank must ask equally often.
  BackendSpec next_spec();

  std::string name() const override;
  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override;
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  void all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) override;
  void reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                      Waiter& waiter) override;
  void all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                         Waiter& waiter) override;
  void agree(Waiter& waiter) override;
  std::unique_ptr<Transport> open_channel(Waiter& waiter) override;
  Completion start_sum(const at::Tensor& tensor, bool compress) override;

  /// Whether one rank has a term for another's shard. Each has one for its own.
  using HasTerm = std::function<bool(int from, int to)>;
  /// As reduce_scatter(), over those terms alone.
  void reduce_terms(at::TensorList tensors, Reduction how, const HasTerm& has_term,
                    const ChunkVisitor& visit, Waiter& waiter);

 protected:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  /// For each rank, 1 if this one sends it a term, or gets one from it, and otherwise 0.
  struct Terms {
    std::vector<int64_t> to;
    std::vector<int64_t> from;
  };

  /// For a subclass, which must then connect().
  explicit C10dTransport(BackendSpec spec) : spec_(std::move(spec)) {}
  /// Calls `make` on a thread that can be abandoned. Its failure is told between the two texts.
  void connect(std::function<BackendPtr(const BackendSpec&)> make, const char* what_failed,
               const char* cure, Waiter& waiter);

  /// Each call of the backend goes through the first, and later the second.
  virtual WorkPtr started(WorkPtr work);
  virtual void wait(const WorkPtr& work, Waiter& waiter);
  /// How much is worth one message.
  virtual size_t batch_bytes() const { return 4 << 20; }
  /// Whether its shards are worth a message each, which needs no copy on either side.
  virtual bool goes_in_place(const at::Tensor& tensor) const;
  /// `sent` has a row for each rank in `terms.to`. Returns this rank's rows, combined.
  virtual at::Tensor reduce_rows(at::Tensor sent, const Terms& terms, Reduce op,
                                 at::ScalarType dtype, Waiter& waiter);

  BackendPtr backend_;

 private:
  WorkPtr start_all_reduce(const at::Tensor& tensor, Reduce op);
  void reduce_batch(at::TensorList batch, Reduction how, const HasTerm& has_term, Waiter& waiter);
  /// Sends to the rank that is `shift` above this one, and receives from that as far below.
  WorkPtr start_shift(int shift, at::Tensor sent, at::Tensor received);
  /// Reduces that part of each shard.
  void reduce_in_place(const at::Tensor& flat, Range part, Reduce op, const HasTerm& has_term,
                       Waiter& waiter);
  void gather_in_place(const at::Tensor& flat, Waiter& waiter);
  void gather_batch(at::TensorList batch, Waiter& waiter);
  void show_own_shards(at::TensorList tensors, const ChunkVisitor& visit) const;

  BackendSpec spec_;
  int children_ = 0;
  /// Gloo's calls that were started and have not been seen to end.
  int64_t unfinished_ = 0;
};

}  // namespace torchrig::detail
