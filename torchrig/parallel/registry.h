#pragma once

#include <memory>
#include <vector>

#include "torchrig/comm/team.h"

// Which team keeps which parameters equal. Optimizers, join() and the end of backward are given no
// wrapper, so they ask here. Any thread may call these. Their lock is taken last, and never held.
namespace torchrig::detail {

class Replica;

/// A number for a new replica, the same on all ranks of its team, and above every number that any
/// of them has had. So all ranks, in whichever teams, put their replicas in one order. Collective.
int64_t agree_on_replica_number(Team& team);
void register_replica(const std::shared_ptr<Replica>& replica);

/// In the order of their numbers.
std::vector<std::shared_ptr<Replica>> live_replicas();
std::vector<std::shared_ptr<Replica>> replicas_on(const Team& team);

/// The first replica that has any of these parameters, or null. Throws if those that have some are
/// on different teams.
std::shared_ptr<Replica> replica_of(at::TensorList parameters);

/// Throws, with the `cure`, unless it is right to give all `ranks` what their first has of these
/// parameters and of their optimizer's state.
void require_replicated_on(const Team& ranks, at::TensorList parameters, const char* cure);

/// Remembers, for as long as the tensor lives, that each rank is to have its own.
void set_rank_local(const at::Tensor& tensor);
bool is_rank_local(const at::Tensor& tensor);
/// `user` is what would keep it equal.
void require_not_rank_local(const at::Tensor& tensor, const char* user);

/// While it lives, a sharded step reduces these parameters' gradients, and replicas leave them.
class Claim : Immovable {
 public:
  Claim(const Team& team, std::vector<at::Tensor> parameters);
  ~Claim();

  /// Null if the parameter is not claimed.
  static const Team* team_of(const at::Tensor& parameter);
  static void clear_gradients(const Team& team);

 private:
  const Team& team_;
  std::vector<at::Tensor> parameters_;
};

}  // namespace torchrig::detail
