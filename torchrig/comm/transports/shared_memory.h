#pragma once

#include "torchrig/comm/transports/shared_segment.h"

namespace torchrig::detail {

/// CPU collectives among the ranks of one host. They work on the tensors in place, in chunks that
/// stay in cache, and add in the order of the ranks however the data is cut.
class SharedMemoryTransport : public Transport {
 public:
  explicit SharedMemoryTransport(std::unique_ptr<SharedSegment> segment)
      : segment_(std::move(segment)) {}

  std::string name() const override { return "shared memory"; }
  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override;
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  void all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) override;
  void reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                      Waiter& waiter) override {
    reduce_by_shards(tensors, {}, how.op, visit, {}, waiter);
  }
  void all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                         Waiter& waiter) override {
    reduce_by_shards({}, tensors, Reduce::Sum, visit, {}, waiter);
  }
  /// Each chunk is reduced, shown and sent out before the next, so it never leaves the cache.
  void reduce_scatter_then_gather(at::TensorList reduced, Reduction how, const ChunkVisitor& visit,
                                  at::TensorList gathered, Waiter& waiter) override {
    reduce_by_shards(reduced, gathered, how.op, visit, {}, waiter);
  }
  bool shows_chunks() const override { return true; }
  void all_reduce_showing(at::TensorList tensors, Reduce op, const ChunkVisitor& visit,
                          Waiter& waiter) override;
  void agree(Waiter& waiter) override;
  bool always_agrees() const override { return true; }
  bool is_within_host() const override { return true; }
  /// Null: the cores that run backward would also do the copying, so there is nothing to overlap.
  std::unique_ptr<Transport> open_channel(Waiter& /*waiter*/) override { return nullptr; }

 private:
  void reduce_in_one_pass(at::TensorList tensors, Reduce op, const ChunkVisitor& visit,
                          Waiter& waiter);
  void reduce_by_shards(at::TensorList reduced, at::TensorList gathered, Reduce op,
                        const ChunkVisitor& visit, const ChunkVisitor& visit_others,
                        Waiter& waiter);
  size_t lane_bytes() const;
  void reduce_piece(std::byte* own, size_t place, int64_t count, at::ScalarType dtype,
                    Reduce op) const;

  std::unique_ptr<SharedSegment> segment_;
};

}  // namespace torchrig::detail
