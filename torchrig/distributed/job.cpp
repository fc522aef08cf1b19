#include "torchrig/distributed/job.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torchrig/core/environment.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/distributed/backends/topology.h"

namespace torchrig::detail {
namespace {

struct CurrentJob {
  std::mutex mutex;
  std::weak_ptr<Job> job;
};

CurrentJob& current_job() {
  static CurrentJob current;
  return current;
}

std::shared_ptr<Job> existing_job() {
  const std::scoped_lock lock(current_job().mutex);
  return current_job().job.lock();
}

at::Device pick_device(const LaunchInfo& info, const WorldOptions& options) {
  const auto accelerator = at::accelerator::getAccelerator();
  const int count =
      options.device_type != at::kCPU && accelerator ? at::accelerator::deviceCount() : 0;
  const bool usable = count > 0 && (info.size == 1 || (accelerator == at::kCUDA && has_nccl()));
  if (options.device_type && options.device_type != (usable ? accelerator : at::kCPU)) {
    fail("WorldOptions::device_type is ", *options.device_type,
         ", but there is no such device that this job can use. `torchrig doctor` lists the "
         "devices.");
  }
  if (!usable && count > 0) {
    rank_zero_warn_once(
        "This job runs on the CPU: several ranks on GPUs need NCCL. Build torchrig "
        "with the CUDA toolkit installed, or set WorldOptions::device_type to the CPU.");
  }
  if (!usable || !accelerator) return at::kCPU;
  // With --gpus-per-task, SLURM shows each task only its own device.
  const int index = count == 1 && info.launcher == "SLURM" ? 0 : info.local_rank;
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

std::shared_ptr<Job> Job::join(const WorldOptions& options) {
  if (auto job = existing_job()) return job;
  auto job = std::make_shared<Job>(options);
  const std::scoped_lock lock(current_job().mutex);
  current_job().job = job;
  return job;
}

std::shared_ptr<Job> Job::if_distributed() {
  auto job = existing_job();
  return job && job->size() > 1 ? job : nullptr;
}

std::shared_ptr<Job> Job::for_call(const char* caller) {
  if (!existing_job() && read_launch_info().size > 1) {
    fail(caller, " needs a World, since this process is one of several ranks. ",
         "Put `rig::World world;` at the start of main().");
  }
  return if_distributed();
}

at::Device Job::current_device() {
  const auto job = existing_job();
  return job ? job->device() : at::kCPU;
}

bool Job::works_on_cpu() {
  const auto job = existing_job();
  return job ? job->device().is_cpu() : at::accelerator::deviceCount() == 0;
}

Job::Job(const WorldOptions& options)
    : info_(read_launch_info()),
      device_(pick_device(info_, options)),
      tuning_({options.keep_freed_memory, options.fast_kernels}) {
  set_process_rank(info_.rank);
  if (info_.size > 1) connect(options);
}

Job::~Job() = default;

void Job::connect(const WorldOptions& options) {
  const bool shared_memory = wants_shared_memory(options);
  const std::chrono::milliseconds timeout = options.timeout.value_or(
      std::chrono::seconds(env_integer("TORCHRIG_TIMEOUT", 1, 100'000'000).value_or(600)));
  if (timeout.count() <= 0) fail("WorldOptions::timeout must be above zero.");
  const Meeting meeting = meet(info_, timeout);
  watch_ = std::make_unique<Watch>(info_, meeting, timeout);

  const NoInterception hidden;
  Watch::Wait wait(*watch_, Call("the start of the job"));
  gloo_ = std::make_unique<C10dTransport>(
      GroupSpec{meeting.store, rank(), size(), timeout, meeting.own_address}, at::kCPU, wait);
  const auto choices =
      detail::gather_text(*gloo_, size(),
                          concat(device_.type(), shared_memory ? " with" : " without",
                                 " shared memory", has_fast_kernels() ? "" : " on stock kernels"),
                          wait);
  if (const auto other = std::ranges::find_if(choices, [&](auto& c) { return c != choices[0]; });
      other != choices.end()) {
    fail("Rank 0 uses ", choices[0], ", but rank ", other - choices.begin(), " uses ", *other,
         ". Give all ranks the same WorldOptions, TORCHRIG_TRANSPORT, TORCHRIG_KERNELS and kind of "
         "device.");
  }
  if (shared_memory) host_aware_ = make_host_aware_transport(*gloo_, meeting.hosts, wait);
  if (device_.is_cuda())
    nccl_ = std::make_unique<C10dTransport>(gloo_->next_spec(), at::kCUDA, wait);
  // Rank 0, and so the store, must stay up until all are connected.
  gloo_->agree(wait);
}

std::string Job::transport_name() const {
  return size() == 1 ? "none" : transport(device_).name();
}

c10::intrusive_ptr<c10d::ProcessGroup> Job::process_group() {
  if (group_) return group_;
  using Type = c10d::ProcessGroup::BackendType;
  const GroupSpec alone{c10::make_intrusive<c10d::HashStore>(), 0, 1, std::chrono::minutes(10),
                        "127.0.0.1"};
  group_ =
      c10::make_intrusive<c10d::ProcessGroup>(gloo_ ? gloo_->store() : alone.store, rank(), size());
  group_->setBackend(at::kCPU, Type::GLOO, gloo_ ? gloo_->backend() : make_gloo(alone));
  if (device_.is_cuda() && has_nccl()) {
    group_->setBackend(at::kCUDA, Type::NCCL, nccl_ ? nccl_->backend() : make_nccl(alone));
  }
  group_->setDefaultBackend(nccl_ ? Type::NCCL : Type::GLOO);
  return group_;
}

bool Job::serves(at::Device device) const {
  return device.is_cpu() || (nccl_ && device == device_);
}

Transport& Job::transport(at::Device device) const {
  if (!serves(device)) {
    fail("This rank cannot communicate tensors on ", device,
         ". Move them to world.device(), which is ", device_, '.');
  }
  if (!device.is_cpu()) return *nccl_;
  return host_aware_ ? *host_aware_ : *gloo_;
}

void Job::run(const Call& call, at::Device device, bool check,
              const std::function<void(Transport&, Waiter&)>& body) {
  Transport& chosen = transport(device);
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  Watch::Wait wait(*watch_, call);
  if (check && !chosen.always_agrees()) transport(at::kCPU).agree(wait);
  body(chosen, wait);
}

void Job::all_reduce(std::string_view what, at::TensorList tensors, Reduce op, bool check) {
  if (tensors.empty()) return;
  std::vector<at::Tensor> reals;
  for (const at::Tensor& tensor : tensors) reals.push_back(as_real(tensor));
  run(Call(what, tensors, static_cast<int>(op)), tensors[0].device(), check,
      [&](Transport& transport, Waiter& waiter) { transport.all_reduce(reals, op, waiter); });
}

void Job::broadcast(std::string_view what, at::TensorList tensors, int root, bool check) {
  if (tensors.empty()) return;
  run(Call(what, tensors, root), tensors[0].device(), check,
      [&](Transport& transport, Waiter& waiter) { transport.broadcast(tensors, root, waiter); });
}

at::Tensor Job::all_gather(std::string_view what, const at::Tensor& own, bool check) {
  at::DimVector sizes{size()};
  sizes.append(own.sizes().begin(), own.sizes().end());
  at::Tensor all = at::empty(sizes, own.options().requires_grad(false));
  run(Call(what, own), own.device(), check, [&](Transport& transport, Waiter& waiter) {
    transport.all_gather(own.contiguous(), all, waiter);
  });
  return all;
}

std::vector<std::string> Job::gather_text(std::string_view what, const std::string& text) {
  std::vector<std::string> texts;
  run(Call(what), at::kCPU, true, [&](Transport& transport, Waiter& waiter) {
    texts = detail::gather_text(transport, size(), text, waiter);
  });
  return texts;
}

int Job::announce(Announcement::Kind kind, int64_t subject) const {
  return joining != nullptr ? joining->announce(kind, subject).first_active_rank : 0;
}

std::vector<std::shared_ptr<Replica>> Job::live_replicas() const {
  std::vector<std::shared_ptr<Replica>> live;
  for (const auto& weak : replicas) {
    if (auto replica = weak.lock()) live.push_back(std::move(replica));
  }
  return live;
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

}  // namespace torchrig::detail
