#pragma once

#include "torchrig/distributed/job.h"
#include "torchrig/optim/fused_step.h"

namespace torchrig::detail {

/// Takes the reduction of an optimizer's gradients over from DDP. Each rank owns one share of
/// every parameter: it reduces that share, steps it, keeps its state, and sends out the result.
class ShardedStep : Immovable {
 public:
  ShardedStep(std::shared_ptr<Job> job, torch::optim::Optimizer& optimizer, const FusedStep& kernel)
      : job_(std::move(job)), optimizer_(optimizer), kernel_(kernel) {}
  ~ShardedStep() { release(); }

  /// Claims the optimizer's present parameters.
  void claim();

  /// Reduces now, if that is still to do, and returns this rank's shares of the mean gradients.
  std::vector<at::Tensor> own_gradients();
  /// Takes the norm during the reduction, if that is still to do, and leaves the scaling to step(),
  /// which has each piece in cache anyway. Returns the norm.
  at::Tensor clip_by_norm(double max_norm, double norm_type);
  /// Without an earlier own_gradients(), reduces and steps each piece while it is in cache.
  void step();
  /// Forgets the reduction, for gradients that are about to be replaced.
  void forget() {
    reduced_ = false;
    clip_factor_.reset();
  }
  bool is_reduced() const { return reduced_; }

  /// From a tensor laid out like its parameter to this rank's share, and back. whole() is
  /// collective.
  at::Tensor share(const at::Tensor& whole) const;
  at::Tensor whole(const at::Tensor& parameter, const at::Tensor& share) const;

  Job& job() const { return *job_; }

 private:
  void release();
  void find_active();
  /// Reduces, and returns the norm of each share that it could take on the way.
  std::vector<at::Tensor> reduce_taking_norms();
  at::Tensor own_view(const at::Tensor& dense) const;
  void exchange(at::TensorList reduced, at::TensorList gathered,
                const Transport::ShareVisitor& visit) const;

  std::shared_ptr<Job> job_;
  torch::optim::Optimizer& optimizer_;
  const FusedStep& kernel_;
  std::vector<const void*> claimed_;
  // The parameters that have a gradient on any rank, with their gradients and groups.
  std::vector<at::Tensor> parameters_;
  std::vector<size_t> groups_;
  bool reduced_ = false;
  // What the reduced gradients have yet to be multiplied by, if defined.
  at::Tensor clip_factor_;
};

}  // namespace torchrig::detail
