#include "torchrig/server/backends/write_watch.h"

#include "torchrig/core/intercept.h"
#include "torchrig/core/sparse.h"

namespace torchrig::detail {
namespace {

const void* identity_of_memory(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return tensor.unsafeGetTensorImpl();
  return tensor.storage().unsafeGetStorageImpl();
}

class WriteInterceptor : public Interceptor {
 public:
  WriteInterceptor(const std::unordered_set<const void*>& storages,
                   const WriteWatch::BeforeWrite& before_write)
      : storages_(storages), before_write_(before_write) {}

  void intercept(OperatorCall& call) override {
    std::vector<at::Tensor> written = tensors_written_by(call);
    if (call.schema().is_mutable() && call.arguments()[0].isTensor() &&
        !call.arguments()[0].toTensor().has_storage())
      written.push_back(call.arguments()[0].toTensor());
    for (const at::Tensor& tensor : written) {
      if (!storages_.contains(identity_of_memory(tensor))) continue;
      has_stopped = !before_write_;
      if (has_stopped) throw WritesToItself();
      before_write_(tensor);
    }
    call.proceed();
  }

  // TorchScript replaces the exception's type, so this tells what it was.
  std::atomic<bool> has_stopped = false;

 private:
  const std::unordered_set<const void*>& storages_;
  const WriteWatch::BeforeWrite& before_write_;
};

}  // namespace

WriteWatch::WriteWatch(at::TensorList persistent) {
  for (const at::Tensor& tensor : persistent) {
    storages_.insert(identity_of_memory(tensor));
    if (!has_sparse_layout(tensor)) continue;
    for (const at::Tensor& part : sparse_parts(tensor)) storages_.insert(identity_of_memory(part));
  }
}

TensorsByName WriteWatch::with_copies_of_own(TensorsByName outputs) const {
  for (auto& [name, tensor] : outputs) {
    if (storages_.contains(identity_of_memory(tensor))) tensor = tensor.clone();
  }
  return outputs;
}

TensorsByName WriteWatch::run(const std::function<TensorsByName()>& call,
                              const BeforeWrite& before_write) const {
  if (storages_.empty()) return call();
  WriteInterceptor interceptor(storages_, before_write);
  const InterceptScope scope(interceptor);
  try {
    return with_copies_of_own(call());
  } catch (const std::exception&) {
    if (interceptor.has_stopped) throw WritesToItself();
    throw;
  }
}

}  // namespace torchrig::detail
