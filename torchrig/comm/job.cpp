#include "torchrig/comm/job.h"

#include <ATen/DeviceAccelerator.h>

#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/core/accelerator.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

at::Device pick_device(const LaunchInfo& info, int local_rank, const WorldOptions& options) {
  const auto accelerator = at::accelerator::getAccelerator();
  const int count = options.device_type != at::kCPU && accelerator ? accelerator_count() : 0;
  const bool usable =
      count > 0 && (info.size == 1 || (accelerator && has_device_backend(*accelerator)));
  if (options.device_type && options.device_type != (usable ? accelerator : at::kCPU)) {
    fail("WorldOptions::device_type is ", *options.device_type,
         ", but there is no such device that this job can use. `torchrig doctor` lists the "
         "devices.");
  }
  if (!usable && count > 0) {
    fail("This host has GPUs, but several ranks on them need NCCL. ", cuda_module_problem(),
         " To train on the CPU, set WorldOptions::device_type to that, or hide the GPUs with "
         "CUDA_VISIBLE_DEVICES.");
  }
  if (!usable || !accelerator) return at::kCPU;
  // Ranks that only seem to have their own, and share one, are refused when they connect.
  const int index = info.may_bind_devices ? local_rank % count : local_rank;
  if (index >= count) {
    fail("The local rank (LOCAL_RANK) is ", index, ", but this host has ", count,
         " devices. Start fewer ranks on it, or set WorldOptions::device_type to the CPU.");
  }
  at::accelerator::setDeviceIndex(static_cast<at::DeviceIndex>(index));
  return {*accelerator, static_cast<at::DeviceIndex>(index)};
}

bool wants_shared_memory(const WorldOptions& options) {
  const std::string choice = env_text("TORCHRIG_TRANSPORT").value_or("auto");
  if (choice != "auto" && choice != "gloo") {
    fail("TORCHRIG_TRANSPORT is ", quote(choice), ". Set it to auto or gloo.");
  }
  return options.shared_memory && choice == "auto";
}

}  // namespace

Job::Job(LaunchInfo place, const WorldOptions& options)
    : launch(std::move(place)), tuning({options.keep_freed_memory, options.fast_kernels}) {
  set_process_rank(launch.rank);
  if (launch.size == 1) return;
  shared_memory = wants_shared_memory(options);
  timeout = options.timeout.value_or(
      std::chrono::seconds(env_integer("TORCHRIG_TIMEOUT", 1, 100'000'000).value_or(600)));
  if (timeout.count() <= 0) fail("WorldOptions::timeout must be above zero.");
}

void Job::take_place(const std::vector<std::string>& hosts, const WorldOptions& options) {
  local_rank = launch.local_rank
                   ? *launch.local_rank
                   : static_cast<int>(std::count(hosts.begin(), hosts.begin() + launch.rank,
                                                 hosts[launch.rank]));
  device = pick_device(launch, local_rank, options);
}

}  // namespace torchrig::detail
