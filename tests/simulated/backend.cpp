// A c10d backend with NCCL's habits, whose data travels through Gloo.

#include <thread>

#include "tests/simulated/machine.h"
#include "torchrig/comm/transports/c10d_backends.h"

namespace simulated {
namespace {

using torchrig::detail::BackendPtr;
using torchrig::detail::BackendSpec;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

// Only wait() takes the machine's mutex, which a thread that is stuck on this work may be holding.
class QueuedWork : public c10d::Work {
 public:
  QueuedWork(WorkPtr transfer, c10::Stream stream, Tensors tensors)
      : transfer_(std::move(transfer)),
        index_(stream.device_index()),
        end_(Machine::instance().now(stream)),
        tensors_(std::move(tensors)) {}

  bool isCompleted() override { return transfer_->isCompleted(); }
  std::exception_ptr exception() const override { return transfer_->exception(); }

  // The host does not wait. From here on the tensors' memory may be reused.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    Machine& machine = Machine::instance();
    const std::scoped_lock lock(machine.mutex);
    if (!machine.waits_are_removed) machine.order_after(current_stream(index_), end_);
    tensors_.clear();
    return true;
  }

 private:
  WorkPtr transfer_;
  c10::DeviceIndex index_;
  Clock end_;
  Tensors tensors_;
};

class LazyBackend : public c10d::Backend {
 public:
  LazyBackend(BackendSpec spec, c10::Device device)
      : Backend(spec.rank, spec.size),
        spec_(std::move(spec)),
        stream_(stream_from_pool(device.index(), true)) {}

  ~LazyBackend() override {
    if (*is_aborted_) static_cast<void>(gloo_.release());  // It would wait for missing ranks.
    if (gloo_ && !is_shut_down_) {
      const std::scoped_lock lock(Machine::instance().mutex);
      Machine::instance().fault("a backend was neither shut down nor aborted");
    }
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "simulated NCCL"; }
  void eagerConnectSingleDevice(c10::Device /*device*/) override {
    if (!gloo_) gloo_ = torchrig::detail::make_gloo(spec_);
  }
  void shutdown() override {
    const std::scoped_lock lock(Machine::instance().mutex);
    ++Machine::instance().calls["shutdown"];
    is_shut_down_ = true;
  }
  void abort() override { *is_aborted_ = true; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    require_nccl_dtype(tensors[0]);
    return launch("all_reduce", tensors[0], tensors[0], [&](at::Tensor& in, at::Tensor& out) {
      Tensors list{out = in};
      return gloo_->allreduce(list, options);
    });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch("broadcast", tensors[0], tensors[0], [&](at::Tensor& in, at::Tensor& out) {
      Tensors list{out = in};
      return gloo_->broadcast(list, options);
    });
  }
  WorkPtr _allgather_base(at::Tensor& all, at::Tensor& own,
                          const c10d::AllgatherOptions& /*options*/) override {
    return launch("all_gather", own, all, [&](at::Tensor& in, at::Tensor& out) {
      Tensors inputs{in};
      std::vector<Tensors> outputs{out.chunk(size_)};
      return gloo_->allgather(outputs, inputs);
    });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& own, at::Tensor& all,
                               const c10d::ReduceScatterOptions& options) override {
    require_nccl_dtype(all);
    TORCH_CHECK(all.numel() == own.numel() * size_ && options.reduceOp == c10d::ReduceOp::SUM);
    return launch("reduce_scatter", all, own, [&](at::Tensor& in, at::Tensor& out) {
      out = in.view({size_, -1})[rank_].view(out.sizes());
      Tensors list{in};
      return gloo_->allreduce(list);
    });
  }
  WorkPtr alltoall_base(at::Tensor& received, at::Tensor& sent, std::vector<int64_t>& from,
                        std::vector<int64_t>& to,
                        const c10d::AllToAllOptions& /*options*/) override {
    return launch("all_to_all", sent, received, [&](at::Tensor& in, at::Tensor& out) {
      return gloo_->alltoall_base(out, in, from, to);
    });
  }

 private:
  static void require_nccl_dtype(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.scalar_type() != at::kShort && !tensor.is_complex(), "NCCL has no ",
                tensor.scalar_type());
  }

  // `transfer` is given copies on the host, and may put another tensor in the place of the second.
  WorkPtr launch(const std::string& name, const at::Tensor& input, const at::Tensor& output,
                 const std::function<WorkPtr(at::Tensor&, at::Tensor&)>& transfer) {
    TORCH_CHECK(!is_shut_down_ && !*is_aborted_, "this backend has ended");
    for (const at::Tensor& tensor : {input, output})
      TORCH_CHECK(tensor.device() == stream_.device() && tensor.is_contiguous(), name,
                  " needs contiguous tensors on ", stream_.device());
    Machine& machine = Machine::instance();
    const bool connects_late = !gloo_;
    eagerConnectSingleDevice(stream_.device());
    const std::scoped_lock lock(machine.mutex);
    if (connects_late) machine.fault(name + " had to connect, where a missing rank would hang it");
    machine.order_after(stream_, machine.now(current_stream(stream_.device_index())));
    machine.start(stream_, name);
    machine.use(input, stream_, false, name);
    machine.use(output, stream_, true, name);
    const at::Tensor target = on_host(output);
    at::Tensor in = on_host(input).clone();
    at::Tensor out = at::empty_like(target);
    const WorkPtr work = transfer(in, out);
    if (output.numel() > 0) {
      const auto block = machine.block_at(output.const_data_ptr());
      const auto arrive = [work, target, out, memory = std::weak_ptr(block),
                           is_aborted = is_aborted_, has_arrived = std::make_shared<bool>(false)] {
        // Like a kernel of NCCL's, it waits for a dead rank until it is aborted.
        while (!*is_aborted && (!work->isCompleted() || work->exception()))
          std::this_thread::sleep_for(std::chrono::microseconds(50));
        if (!std::exchange(*has_arrived, true) && !*is_aborted && !memory.expired())
          std::memcpy(target.data_ptr(), out.const_data_ptr(), out.nbytes());
      };
      block->arrivals.emplace_back(arrive);
      machine.when_done(stream_, arrive);
    }
    return c10::make_intrusive<QueuedWork>(work, stream_, Tensors{input, output});
  }

  BackendSpec spec_;
  c10::Stream stream_;
  BackendPtr gloo_;
  bool is_shut_down_ = false;
  std::shared_ptr<std::atomic<bool>> is_aborted_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

void register_backend() {
  torchrig::detail::set_private_use_backend(
      [](const BackendSpec& spec, c10::Device device) -> BackendPtr {
        return c10::make_intrusive<LazyBackend>(spec, device);
      });
}

}  // namespace simulated
