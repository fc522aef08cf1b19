#pragma once

#include "torchrig/distributed/backends/shared_segment.h"

namespace torchrig::detail {

/// CPU collectives among the ranks of one host. They work on the tensors in place, in pieces that
/// stay in cache, and add in the order of the ranks however the data is cut.
class SharedMemoryTransport : public Transport {
 public:
  explicit SharedMemoryTransport(std::unique_ptr<SharedSegment> segment)
      : segment_(std::move(segment)) {}

  std::string name() const override { return "shared memory"; }
  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override;
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  void exchange_shares(at::TensorList reduced, at::TensorList gathered, bool compress,
                       const ShareVisitor& visit, Waiter& waiter) override;
  bool shows_pieces() const override { return true; }
  void all_reduce_showing(at::TensorList tensors, Reduce op, const ShareVisitor& visit,
                          Waiter& waiter) override;
  void agree(Waiter& waiter) override;
  bool always_agrees() const override { return true; }
  /// Null: the cores that run backward would also do the copying, so there is nothing to overlap.
  std::unique_ptr<Transport> open_channel(Waiter& /*waiter*/) override { return nullptr; }

 private:
  void reduce_in_one_pass(at::TensorList tensors, Reduce op, const ShareVisitor& visit,
                          Waiter& waiter);
  void reduce_by_shares(at::TensorList reduced, at::TensorList gathered, Reduce op,
                        const ShareVisitor& visit, const ShareVisitor& visit_others,
                        Waiter& waiter);
  void reduce_piece(std::byte* own, size_t place, int64_t count, at::ScalarType dtype,
                    Reduce op) const;

  std::unique_ptr<SharedSegment> segment_;
};

}  // namespace torchrig::detail
