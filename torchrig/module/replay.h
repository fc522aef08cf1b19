#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Generator.h>

#include "torchrig/core/autocast_state.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/private_random.h"

namespace torchrig::detail {

/// Lets a function run a second time as it did the first, and leave no trace of that.
///
/// It is made just before the first run, and notes the thread's settings and generators. As an
/// interceptor of that run, it notes the old values of whatever the run overwrites, other than its
/// own tensors. One thread uses it at a time.
class Replay : public Interceptor {
 public:
  Replay();

  void intercept(OperatorCall& call) override;
  bool only_watches() const override { return true; }
  void leave() noexcept override { made_ = {}; }

  /// Calls `function` with all as it was before the first run, and then brings the present back.
  void run(const std::function<void()>& function);

  /// Whether run() changes this tensor's memory when it ends.
  bool restores(const at::Tensor& tensor) const;

 private:
  struct Write {
    at::Tensor target;  ///< Outside autograd, with the version counter of what was written.
    at::Tensor before;
  };
  struct Draw {
    at::Generator generator;
    at::Tensor before;
  };

  void note_write(const c10::IValue& value);
  void note_draw(at::Generator generator);
  void run_with_first_draws(const std::function<void()>& function);

  AutocastState autocast_ = AutocastState::of_this_thread();
  std::vector<std::shared_ptr<Interceptor>> interceptors_ = interceptors_for_recomputation();
  std::vector<Write> writes_;
  /// The storages that the first run's operators made. A weak pointer keeps an address from reuse.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> made_;
  std::vector<Draw> draws_;
  /// The process's generators, or else those of the PrivateRandom that the first run was in.
  std::optional<RandomState> process_random_;
  std::optional<PrivateRandom::State> private_random_;
};

}  // namespace torchrig::detail
