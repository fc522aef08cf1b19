#pragma once

#include <optional>

#include "torchrig/comm/team.h"
#include "torchrig/parallel/buckets.h"
#include "torchrig/parallel/ddp.h"
#include "torchrig/parallel/square_sum.h"

namespace torchrig::detail {

/// Replaces the gradients of a replica's parameters with their means over the ranks.
///
/// Each p.grad() stays this rank's own until average(), so a backward pass that throws loses
/// nothing. Over a network, copies leave earlier in Buckets. Shared memory reduces in place at the
/// end, because the same cores would do both jobs. Its replica's mutex guards it.
class Averager : Immovable {
 public:
  /// Collective. `number` is the replica's.
  Averager(Team& team, int64_t number, std::vector<at::Tensor> parameters,
           std::vector<bool> expects_sparse, const DdpOptions& options);

  /// Call when a backward pass first reaches a parameter: since the last, some may have been
  /// frozen, thawed, cast or claimed.
  void plan();
  /// Notes that backward has added to a gradient.
  void ready(size_t index);
  /// Collective.
  void average();

  /// The 2-norm of a gradient, with the same bits on all ranks, whether the last reduction took it
  /// or not. From the first call on, reductions do. Undefined where none can.
  at::Tensor norm_of(const at::Tensor& gradient);

 private:
  at::Tensor local_flags() const;
  std::vector<at::Tensor> reduce_dense(const at::Tensor& flags);
  void reduce_in_place(at::TensorList gradients);
  at::Tensor reduce_sparse(const at::Tensor& parameter);

  Team& team_;
  int64_t number_;
  std::vector<at::Tensor> parameters_;
  std::vector<bool> expects_sparse_;
  DdpOptions options_;
  /// For buckets on the CPU and on the accelerator, where there is a network.
  std::array<std::unique_ptr<Transport>, 2> channels_;

  std::vector<bool> takes_part_;
  std::vector<at::TensorOptions> planned_for_;
  std::optional<Buckets> buckets_;
  std::optional<ReducedNorms> norms_;
};

}  // namespace torchrig::detail
