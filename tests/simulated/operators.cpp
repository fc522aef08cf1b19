// Runs the device's operators on the CPU's kernels, with CUDA's rules for devices and for waiting.

#include <cstring>
#include <unordered_map>

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/simulated/machine.h"

namespace simulated {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

// What the CPU's kernels call is none of the program's business.
class InsideKernel {
  std::scoped_lock<std::recursive_mutex> lock_{Machine::instance().mutex};
  c10::impl::ExcludeDispatchKeyGuard unseen_{
      c10::autocast_dispatch_keyset.add(c10::DispatchKey::DeferredInit)};
};

at::Tensor laid_out_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  at::Tensor made =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                    model.storage_offset());
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

c10::Storage storage_on_host(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(Machine::instance().bytes_at(storage.data()), c10::kCPU),
          c10::GetDefaultCPUAllocator(), /*resizable=*/true};
}

void fill_storage(const c10::Storage& storage, const c10::Storage& host) {
  if (host.nbytes() > 0)
    std::memcpy(Machine::instance().bytes_at(storage.data()), host.data(), host.nbytes());
}

// Gives the value with each tensor in it replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), replace));
  return list;
}

// The normalisations update their statistics without saying so in their schemas.
bool is_written(const c10::Argument& formal) {
  return (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
         formal.name().starts_with("running_");
}

// One call of an operator.
class Launch {
 public:
  explicit Launch(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {}

  void run(torch::jit::Stack& stack) {
    const auto& formals = op_.schema().arguments();
    const size_t first = stack.size() - formals.size();
    for (size_t i = 0; i < formals.size(); ++i) send_to_host(formals[i], stack[first + i]);
    const c10::DeviceGuard on_device(device_.value_or(kType));
    const c10::Stream stream = current_stream();
    machine_.start(stream, name_);
    op_.redispatchBoxed(kHostKeys, &stack);
    for (const Argument& argument : arguments_) {
      if (argument.is_written) follow_changes(argument);
      machine_.use(argument.tensor, stream, argument.is_written, name_);
    }
    for (size_t i = first; i < stack.size(); ++i)
      stack[i] = map_tensors(stack[i], [&](const at::Tensor& host) { return bring_back(host); });
    // These read a value, or a size, on the host. Indexing does so only for a mask.
    const bool has_unknown_size =
        op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index";
    if (waits_ || has_unknown_size || op_.hasTag(at::Tag::data_dependent_output))
      machine_.host_waits_for(machine_.now(stream), name_);
  }

 private:
  struct Argument {
    at::Tensor tensor;
    at::Tensor host;
    bool is_written;
  };

  void note_device(c10::Device device) {
    if (!device.has_index()) device = current_stream().device();
    if (device_ && *device_ != device)
      machine_.fault(c10::str(name_, " has tensors of two devices, ", *device_, " and ", device));
    device_ = device;
  }

  void send_to_host(const c10::Argument& formal, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      note_device(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (formal.name() == "generator") {
      TORCH_CHECK(value.isNone() || value.toGenerator().device().type() == kType, name_,
                  " was given the CPU's generator");
      value = host_generator(value.isNone()
                                 ? at::globalContext().defaultGenerator(device_.value_or(kType))
                                 : value.toGenerator());
    } else {
      const bool writes = is_written(formal);
      const bool are_indices = value.isOptionalTensorList() && !value.isTensorList();
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        waits_ = waits_ || (are_indices && (tensor.is_cpu() || tensor.dtype() == at::kBool));
        if (!tensor.is_cpu()) return alias_of(tensor, writes);
        if (!are_indices && (tensor.dim() > 0 || writes))
          machine_.fault(
              c10::str(name_, " has tensors of two devices: ", formal.name(), " is the CPU's"));
        return tensor;
      });
    }
  }

  // Kernels look at whether tensors, or their storages, are the same.
  at::Tensor alias_of(const at::Tensor& tensor, bool is_written) {
    note_device(tensor.device());
    at::Tensor& host = aliases_[tensor.unsafeGetTensorImpl()];
    if (!host.defined()) {
      c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
      if (!storage) storage = storage_on_host(tensor.storage());
      host = laid_out_like(tensor, storage, kHostKeys);
    }
    arguments_.push_back({tensor, host, is_written});
    return host;
  }

  // The kernel may have resized it.
  void follow_changes(const Argument& argument) const {
    const auto& [tensor, host, is_written] = argument;
    if (host.storage().data() != machine_.bytes_at(tensor.storage().data())) {
      if (host.storage().nbytes() > tensor.storage().nbytes())
        resize_storage(tensor.storage(), host.storage().nbytes());
      fill_storage(tensor.storage(), host.storage());
    }
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                          host.storage_offset());
    }
  }

  at::Tensor bring_back(const at::Tensor& host) const {
    for (const Argument& argument : arguments_) {
      if (argument.is_written && argument.host.is_same(host)) return argument.tensor;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided,
                                "the simulated device has no sparse tensors");
    const c10::Storage storage(c10::Storage::use_byte_size_t(), host.storage().nbytes(),
                               c10::GetAllocator(kType), /*resizable=*/true);
    fill_storage(storage, host.storage());
    at::Tensor result = laid_out_like(host, storage, kDeviceKeys);
    machine_.use(result, current_stream(), true, name_);
    return result;
  }

  Machine& machine_ = Machine::instance();
  const c10::OperatorHandle& op_;
  std::string name_;
  std::optional<c10::Device> device_;
  bool waits_ = false;
  std::vector<Argument> arguments_;
  std::unordered_map<const void*, at::Tensor> aliases_;
  std::unordered_map<const void*, c10::Storage> storages_;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& formals = op.schema().arguments();
  const auto* alias = formals.empty() ? nullptr : formals[0].alias_info();
  // The CPU's kernels for views touch no data, and serve any device.
  const std::string& name = op.schema().name();
  if ((alias != nullptr && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to")
    return op.redispatchBoxed(kHostKeys, stack);
  // As a real kernel does, so that a storage which copies itself on a write can.
  const auto given = torch::jit::last(*stack, formals.size());
  for (size_t i = 0; i < formals.size(); ++i) {
    if (!is_written(formals[i])) continue;
    map_tensors(given[i], [](const at::Tensor& tensor) {
      tensor.storage().mutable_data();
      return tensor;
    });
  }
  const InsideKernel inside;
  Launch(op).run(*stack);
}

at::Tensor make_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                      std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                      std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kType), kDeviceKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor make_empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                              std::optional<at::ScalarType> dtype,
                              std::optional<at::Layout> /*layout*/,
                              std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  const InsideKernel inside;
  const at::NoGradGuard no_grad;
  Machine& machine = Machine::instance();
  const std::string what = from.is_cpu() ? "a copy from the host"
                           : to.is_cpu() ? "a copy to the host"
                                         : "a copy";
  const c10::Stream stream = current_stream((from.is_cpu() ? to : from).device().index());
  machine.start(stream, what);
  if (!from.is_cpu()) machine.use(from, stream, false, what);
  if (!to.is_cpu()) {
    machine.require_own(to.device().index(), what);
    machine.use(to, stream, true, what);
  }
  on_host(to).copy_(on_host(from));
  if (!from.is_cpu() && !to.is_cpu()) return to;

  // Anything else goes through memory that is not pinned, for which CUDA may block.
  const at::Tensor host = on_host(from.is_cpu() ? from : to);
  if (!non_blocking || to.dtype() != from.dtype() || to.sizes() != from.sizes() ||
      to.strides() != from.strides() || !host.is_non_overlapping_and_dense() ||
      !is_pinned(host.const_data_ptr())) {
    machine.host_waits_for(machine.now(stream), what);
  } else if (from.is_cpu()) {
    machine.when_done(stream, [host, sent = host.clone()] {
      if (!same_bytes(host, sent))
        Machine::instance().fault("the host wrote to pinned memory that a copy had yet to read");
    });
  } else {
    machine.when_done(stream, [host, values = host.clone()] {
      std::memcpy(host.data_ptr(), values.const_data_ptr(), host.nbytes());
    });
    std::memset(host.data_ptr(), 0xff, host.nbytes());
  }
  return to;
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  const InsideKernel inside;
  Machine::instance().record_stream(tensor.storage().data(), stream);
}

}  // namespace

at::Tensor on_host(const at::Tensor& tensor) {
  return laid_out_like(
      tensor, tensor.is_cpu() ? tensor.storage() : storage_on_host(tensor.storage()), kHostKeys);
}

void register_operators() {
  const auto fallback = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  constexpr auto kKey = c10::DispatchKey::PrivateUse1;
  static auto& any = *new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  any.fallback(fallback());
  static auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  aten.impl("empty.memory_format", TORCH_FN(make_empty));
  aten.impl("empty_strided", TORCH_FN(make_empty_strided));
  aten.impl("copy_", TORCH_FN(copy));
  aten.impl("record_stream", TORCH_FN(record_stream));
  // The first two would be sent to a kernel that is missing. torchrig looks for the others.
  for (const char* name : {"convolution", "convolution_backward", "_fused_adam_", "_fused_adamw_",
                           "_fused_sgd_", "_fused_adagrad_"})
    aten.impl(name, fallback());
}

}  // namespace simulated
