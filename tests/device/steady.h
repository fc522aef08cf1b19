#pragma once

#include <fcntl.h>
#include <unistd.h>

#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAFunctions.h>
#endif

#include "tests/cpu/tuned.h"
#include "tests/simulated/simulated.h"
#include "tests/support/support.h"

/// Fails the test if `work` has the host wait for the device. On CUDA that needs the toolkit.
inline void expect_no_waits(const std::function<void()>& work) {
#ifdef USE_C10D_NCCL
  using Mode = c10::cuda::SyncDebugMode;
  c10::cuda::warning_state().set_sync_debug_mode(Mode::L_ERROR);
  const rig::detail::AtExit allow(
      [] { c10::cuda::warning_state().set_sync_debug_mode(Mode::L_DISABLED); });
#endif
  const int64_t waits = simulated::host_waits();
  work();
  EXPECT_EQ(simulated::host_waits() - waits, 0) << simulated::last_host_wait();
}

/// One that believes it is on a terminal, and so reads its loss at the first step.
inline std::unique_ptr<rig::Progress> make_eager_progress(int64_t steps) {
  const Variable kind("TERM", "xterm");
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  const int output = ::dup(STDOUT_FILENO);
  EXPECT_EQ(::dup2(terminal, STDOUT_FILENO), STDOUT_FILENO);
  auto progress = std::make_unique<rig::Progress>("steady", steps);
  ::dup2(output, STDOUT_FILENO);
  ::close(output);
  ::close(terminal);
  return progress;
}

constexpr int64_t kSteadySteps = 20;

/// An epoch with the loader, BatchNorm, fp16, clipping, metrics and progress. Returns a weight.
template <typename Wrap>
Tensor train_without_waiting(bool sharded, const Wrap& wrap) {
  auto net = here::placed(nn::Sequential(nn::Conv2d(1, 4, 3), nn::BatchNorm2d(4), nn::Dropout(0.1),
                                         nn::Flatten(), nn::Linear(16, 2)));
  const auto model = wrap(net);
  torch::optim::AdamW adamw(net->parameters(), 0.01);
  rig::Optimizer optimizer(adamw, {.precision = rig::Precision::Float16,
                                   .loss_scale = {.initial = 1 << 20},
                                   .sharded = sharded});
  const int64_t rows = kSteadySteps * 4 * rig::World().size();
  auto loader = rig::make_loader(torch::randn({rows, 1, 4, 4}), torch::randn({rows, 2}),
                                 {.batch_size = 4, .shuffle = true});
  rig::Metrics metrics;
  const auto progress = make_eager_progress(loader.size());
  expect_no_waits([&] {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      Tensor loss;
      {
        const auto scope = optimizer.autocast();
        loss = (model(batch.data) - batch.target).square().mean();
      }
      optimizer.scale_loss(loss).backward();
      metrics.add("norm", optimizer.clip_grad_norm(1));
      optimizer.step();
      metrics.add("loss", loss, 4);
      progress->update(loss, 4);
    }
  });
  EXPECT_LT(optimizer.loss_scale(), 1 << 20) << "no step overflowed";
  EXPECT_GT(optimizer.loss_scale(), 1 << 8) << "too few steps were taken";
  EXPECT_LT(metrics.reduce().at("loss"), 3);
  const rig::Gathered whole(net);
  return net->parameters()[0].clone();
}

inline Tensor train_without_waiting(bool sharded) {
  return train_without_waiting(
      sharded, [](const auto& net) { return rig::make_ddp(net, {.bucket_bytes = 64}); });
}
