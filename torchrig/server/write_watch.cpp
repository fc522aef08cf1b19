#include "torchrig/server/write_watch.h"

#include "torchrig/core/intercept.h"

namespace torchrig::detail {
namespace {

class WriteInterceptor : public Interceptor {
 public:
  WriteInterceptor(const std::unordered_set<const void*>& storages,
                   const WriteWatch::BeforeWrite& before_write)
      : storages_(storages), before_write_(before_write) {}

  void intercept(OperatorCall& call) override {
    for (const at::Tensor& tensor : tensors_written_by(call)) {
      if (!storages_.contains(tensor.storage().unsafeGetStorageImpl())) continue;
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
    if (tensor.has_storage()) storages_.insert(tensor.storage().unsafeGetStorageImpl());
  }
}

TensorsByName WriteWatch::run(const std::function<TensorsByName()>& call,
                              const BeforeWrite& before_write) const {
  if (storages_.empty()) return call();
  WriteInterceptor interceptor(storages_, before_write);
  const InterceptScope scope(interceptor);
  try {
    TensorsByName outputs = call();
    for (auto& [name, tensor] : outputs) {
      if (storages_.contains(tensor.storage().unsafeGetStorageImpl())) tensor = tensor.clone();
    }
    return outputs;
  } catch (const std::exception&) {
    if (interceptor.has_stopped) throw WritesToItself();
    throw;
  }
}

}  // namespace torchrig::detail
