#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <iostream>

#include <ATen/DeviceAccelerator.h>
#include <ATen/Version.h>
#include <torch/nn/modules/linear.h>
#include <torch/version.h>

#include "cli/commands.h"
#include "cli/run.h"
#include "torchrig/comm/launch_info.h"
#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/comm/transports/shared_segment.h"
#include "torchrig/comm/world.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/print.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/parallel/ddp.h"

namespace torchrig::cli {
namespace {

std::string libtorch_path() {
  Dl_info info{};
  if (::dladdr(reinterpret_cast<void*>(&at::show_config), &info) == 0) return "an unknown place";
  return detail::escape(std::filesystem::weakly_canonical(info.dli_fname).string());
}

std::string devices_text() {
  std::string text =
      detail::concat("CPU (", detail::usable_cores(), " cores, ", at::get_cpu_capability(), ')');
  if (const auto type = at::accelerator::getAccelerator()) {
    text += detail::concat(", ", int{at::accelerator::deviceCount()}, " of ", *type);
  }
  return text;
}

std::string shared_memory_text() {
  const std::string folder = detail::SharedSegment::folder();
  std::error_code error;
  const auto space = std::filesystem::space(folder, error);
  if (error) return detail::concat(detail::escape(folder), ": ", error.message());
  return detail::concat(detail::format_bytes(static_cast<int64_t>(space.available)), " free in ",
                        detail::escape(folder), "; a rank needs about ",
                        detail::format_bytes(2 * detail::SharedSegment::kBufferBytes));
}

std::string huge_pages_text() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return modes.empty() || modes.find("[never]") != std::string::npos
             ? "off in this system, so large tensors are slower"
             : "used for large tensors";
}

std::string job_text() {
  const detail::LaunchInfo info = detail::read_launch_info();
  if (info.launcher == "none") return "no launcher's variables, so a world of one";
  return detail::concat("by the variables of ", info.launcher, ", rank ", info.rank, " of ",
                        info.size, ", local rank ",
                        info.local_rank ? std::to_string(*info.local_rank) : "by its host",
                        ", meeting at ", detail::escape(info.address), ':', info.port);
}

}  // namespace

std::string version_text() {
  return "torchrig " TORCHRIG_VERSION " (LibTorch " TORCH_VERSION ")";
}

int doctor() {
  std::cout << version_text() << "\nLibTorch:      " << libtorch_path()
            << "\ndevices:       " << devices_text() << "\nbackends:      shared memory, Gloo"
            << (detail::has_device_backend(at::kCUDA) ? ", NCCL" : "")
            << "\nshared memory: " << shared_memory_text()
            << "\nhuge pages:    " << huge_pages_text() << '\n';
  bool healthy = true;
  for (const auto& [label, text] : {std::pair{"kernels:       ", &detail::describe_kernels},
                                    std::pair{"job:           ", &job_text}}) {
    try {
      std::cout << label << text() << '\n';
    } catch (const Error& error) {
      std::cout << error.what() << '\n';
      healthy = false;
    }
  }
  const DebugDisabled two_real_ranks;
  const int status = run(
      {.ranks = 2,
       .command = {std::filesystem::read_symlink("/proc/self/exe"), "doctor", "--self-test-rank"}});
  if (status != 0) std::cout << "self-test:     failed\n";
  return healthy && status == 0 ? 0 : 1;
}

int count_gpus() {
  std::cout << int{at::accelerator::deviceCount()} << '\n';
  return 0;
}

int self_test() {
  const bool two_gpus = at::accelerator::getAccelerator() && at::accelerator::deviceCount() >= 2;
  const World world({.timeout = std::chrono::seconds(30),
                     .device_type = two_gpus ? std::nullopt : std::optional(at::kCPU)});
  const torch::nn::Linear layer(4, 1);
  layer.ptr()->to(world.device());
  const auto model = make_ddp(layer);
  // The weight's gradient is the input: 1 on rank 0, and 2 on rank 1.
  model(at::full({1, 4}, world.rank() + 1.0, world.device())).sum().backward();
  if (!layer->weight.grad().eq(1.5).all().item<bool>())
    detail::fail("The ranks' gradients were not averaged.");
  rank_zero_print("self-test:     passed, with 2 ranks on ", world.device().type(), " through ",
                  world.transport());
  return 0;
}

}  // namespace torchrig::cli
