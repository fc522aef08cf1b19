#include "torchrig/comm/team.h"

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torchrig/comm/device_transport.h"
#include "torchrig/comm/sockets.h"
#include "torchrig/comm/transports/topology.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/threads.h"

namespace torchrig::detail {

Team::Team(std::shared_ptr<const Job> job, RendezvousInfo rendezvous, std::shared_ptr<Team> parent,
           Transports transports)
    : parent_(std::move(parent)), job_(std::move(job)), rendezvous_(std::move(rendezvous)) {
  if (size() > 1) connect(transports);
}

Team::~Team() {
  if (background_) background_->waitWorkComplete();
}

void Team::connect(Transports transports) {
  watch_ = std::make_unique<Watch>(rendezvous_, job_->timeout);
  const NoInterception hidden;
  Watch::Wait wait(*watch_, Call(parent_ ? "split" : "the start of the job"));
  gloo_ = std::make_unique<C10dTransport>(
      BackendSpec{rendezvous_.point.store, rank(), size(), job_->timeout, rendezvous_.own_address,
                  world_ranks()},
      wait);
  messenger_ = std::make_unique<Messenger>(gloo_->backend());
  const auto choices = detail::gather_text(
      *gloo_, size(),
      concat(job_->device.type(), job_->shared_memory ? " with" : " without", " shared memory",
             job_->has_fast_kernels() ? "" : " on stock kernels"),
      wait);
  if (const auto other = std::ranges::find_if(choices, [&](auto& c) { return c != choices[0]; });
      other != choices.end()) {
    fail("Rank 0 uses ", choices[0], ", but rank ", other - choices.begin(), " uses ", *other,
         ". Give all ranks the same WorldOptions, TORCHRIG_TRANSPORT, TORCHRIG_KERNELS and kind of "
         "device.");
  }
  const bool has_all = transports == Transports::kAll;
  if (has_all && job_->shared_memory)
    host_aware_ = make_host_aware_transport(*gloo_, rendezvous_.hosts, wait);
  if (has_all && !job_->device.is_cpu())
    on_device_ = std::make_unique<DeviceTransport>(gloo_->next_spec(), job_->device, *watch_, wait);
  // The first rank, and so the store, must stay up until all are connected.
  gloo_->agree(wait);
}

std::shared_ptr<Team> Team::split(int64_t color, Transports transports) {
  RendezvousInfo rendezvous{0, world_ranks()};
  if (size() > 1) {
    const auto colors = gather_text("split", std::to_string(color));
    std::vector<int> members;
    rendezvous = {.own_address = rendezvous_.own_address};
    for (int other = 0; other < size(); ++other) {
      if (colors[other] != colors[rank()]) continue;
      if (other == rank()) rendezvous.rank = static_cast<int>(members.size());
      members.push_back(other);
      rendezvous.world_ranks.push_back(world_ranks()[other]);
      rendezvous.hosts.push_back(rendezvous_.hosts[other]);
    }
    rendezvous.point = open_rendezvous_point(members);
  }
  return std::make_shared<Team>(job_, std::move(rendezvous), shared_from_this(), transports);
}

// All ranks of this team call it, each with the members of its own new team.
RendezvousPoint Team::open_rendezvous_point(const std::vector<int>& members) {
  const bool serves_store = members.size() > 1 && members[0] == rank();
  Descriptor listener = serves_store ? listen_for_ranks(rendezvous_.own_address, 0) : Descriptor();
  const auto places = gather_text(
      "split", serves_store ? concat(rendezvous_.own_address, ' ', port_of(listener)) : "");
  RendezvousPoint point;
  point.is_served_here = serves_store;
  std::istringstream(places[members[0]]) >> point.address >> point.port;
  point.name = concat("rank ", world_ranks()[members[0]], " at ", point.address);
  run(Call("split"), at::kCPU, false, [&](Transport& transport, Waiter& waiter) {
    if (members.size() > 1) {
      auto opened = start_abandonable(
          [point, listener = std::move(listener), timeout = job_->timeout]() mutable {
            return open_store(point.address, point.port, std::move(listener), timeout);
          });
      while (opened.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready)
        waiter.still_waiting();
      try {
        point.store = opened.get();
      } catch (const std::exception& error) {
        waiter.connection_lost(reason(error));
      }
    }
    transport.agree(waiter);
  });
  return point;
}

c10::intrusive_ptr<c10d::ProcessGroup> Team::process_group() {
  if (process_group_) return process_group_;
  using Type = c10d::ProcessGroup::BackendType;
  const BackendSpec alone{c10::make_intrusive<c10d::HashStore>(),
                          0,
                          1,
                          std::chrono::minutes(10),
                          "127.0.0.1",
                          world_ranks()};
  auto made =
      c10::make_intrusive<c10d::ProcessGroup>(gloo_ ? gloo_->store() : alone.store, rank(), size());
  made->setBackend(at::kCPU, Type::GLOO, gloo_ ? gloo_->backend() : make_gloo(alone));
  const at::Device device = job_->device;
  const Type of_device = device.is_cuda() ? Type::NCCL : Type::CUSTOM;
  if (!on_device_ && has_device_backend(device.type())) {
    watch_ = std::make_unique<Watch>(rendezvous_, alone.timeout);
    Watch::Wait wait(*watch_, Call("process_group"));
    on_device_ = std::make_unique<DeviceTransport>(alone, device, *watch_, wait);
  }
  if (on_device_) made->setBackend(device.type(), of_device, on_device_->backend());
  made->setDefaultBackend(on_device_ ? of_device : Type::GLOO);
  return process_group_ = made;
}

bool Team::serves(at::Device device) const {
  return device.is_cpu() || (on_device_ && device == job_->device);
}

Transport& Team::transport(at::Device device) const {
  if (!serves(device)) {
    fail("This rank cannot communicate tensors on ", device,
         ". Move them to world.device(), which is ", job_->device, '.');
  }
  if (!device.is_cpu()) return *on_device_;
  return host_aware_ ? *host_aware_ : *gloo_;
}

Messenger& Team::messenger() const {
  watch_->require_health();
  return *messenger_;
}

void Team::run(const Call& call, at::Device device, bool check,
               const std::function<void(Transport&, Waiter&)>& body) {
  Transport& chosen = transport(device);
  if (background_ && !background_->inThreadPool()) background_->waitWorkComplete();
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  Watch::Wait wait(*watch_, call);
  if (check && !chosen.always_agrees()) transport(at::kCPU).agree(wait);
  body(chosen, wait);
}

std::shared_future<at::Tensor> Team::start(std::function<at::Tensor()> collective) {
  const auto task = std::make_shared<std::packaged_task<at::Tensor()>>(std::move(collective));
  auto result = task->get_future().share();
  if (size() == 1 || debug_mode()) {
    (*task)();
    return result;
  }
  if (!background_) background_ = std::make_unique<c10::ThreadPool>(1);
  background_->run([task] { (*task)(); });
  return result;
}

c10::Stream Team::side_stream() {
  return side_stream_ ? *side_stream_ : side_stream_.emplace(new_stream(job_->device));
}

void Team::all_reduce(std::string_view what, at::TensorList tensors, Reduce op, bool check) {
  if (tensors.empty()) return;
  std::vector<at::Tensor> reals;
  for (const at::Tensor& tensor : tensors) reals.push_back(as_real(tensor));
  run(Call(what, tensors, static_cast<int>(op)), tensors[0].device(), check,
      [&](Transport& transport, Waiter& waiter) { transport.all_reduce(reals, op, waiter); });
}

void Team::broadcast(std::string_view what, at::TensorList tensors, int root, bool check) {
  if (tensors.empty()) return;
  run(Call(what, tensors, root), tensors[0].device(), check,
      [&](Transport& transport, Waiter& waiter) { transport.broadcast(tensors, root, waiter); });
}

at::Tensor Team::all_gather(std::string_view what, const at::Tensor& own, bool check) {
  at::DimVector sizes{size()};
  sizes.append(own.sizes().begin(), own.sizes().end());
  at::Tensor all = at::empty(sizes, own.options().requires_grad(false));
  run(Call(what, own), own.device(), check, [&](Transport& transport, Waiter& waiter) {
    transport.all_gather(own.contiguous(), all, waiter);
  });
  return all;
}

std::vector<std::string> Team::gather_text(std::string_view what, const std::string& text) {
  std::vector<std::string> texts;
  run(Call(what), at::kCPU, true, [&](Transport& transport, Waiter& waiter) {
    texts = detail::gather_text(transport, size(), text, waiter);
  });
  return texts;
}

}  // namespace torchrig::detail
