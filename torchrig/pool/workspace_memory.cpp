#include "torchrig/pool/workspace_memory.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/text.h"
#include "torchrig/io/pack_format.h"

namespace torchrig::detail {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Whether this thread is inside an operator that a StepInWorkspace has seen.
thread_local bool is_inside_watched_operator = false;

void copy_storage(const at::Tensor& to, const c10::Storage& storage) {
  to.copy_(at::empty({0}, to.options()).set_(storage, 0, {to.numel()}));
}

void for_each_storage(std::span<const c10::IValue> values,
                      const std::function<void(const c10::Storage&)>& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_each_storage(value.toListRef(), visit);
    if (value.isTensor() && value.toTensor().has_storage()) visit(value.toTensor().storage());
  }
}

}  // namespace

// No operator runs under this mutex, since freeing a tensor takes it.
struct WorkspaceMemory::Books {
  std::mutex mutex;
  FreeList free_list;
  std::map<int64_t, WeakStorage> tenants;  // By offset.
};

// What a storage's memory is while it lies in the workspace.
struct WorkspaceMemory::Lease {
  static void end(void* lease) {
    const std::unique_ptr<Lease> own(static_cast<Lease*>(lease));
    const std::scoped_lock lock(own->books->mutex);
    own->books->tenants.erase(own->offset);
    own->books->free_list.add(own->offset, own->room);
  }

  std::shared_ptr<Books> books;
  int64_t offset;
  int64_t room;
};

WorkspaceMemory::WorkspaceMemory(PoolResources& pool,
                                 const std::vector<std::pair<int64_t, int64_t>>& blocks)
    : pool_(pool), stream_(current_stream(pool.options.device)), books_(std::make_shared<Books>()) {
  for (const auto& [offset, bytes] : blocks) books_->free_list.add(offset, bytes);
  // The copies' stream has waited for the last use of each evicted model.
  pool.route.compute_waits_for(pool.route.after_copies());
}

WorkspaceMemory::~WorkspaceMemory() {
  const NoInterception hidden;
  const c10::StreamGuard on_stream(stream_);
  std::unique_lock lock(books_->mutex);
  const auto tenants = books_->tenants;
  lock.unlock();
  for (const auto& entry : tenants) {
    const c10::Storage storage(entry.second.lock());
    if (!storage) continue;
    try {
      const at::Tensor home = at::empty({static_cast<int64_t>(storage.nbytes())},
                                        at::dtype(at::kByte).device(stream_.device()));
      copy_storage(home, storage);
      storage.set_data_ptr_noswap(home.storage().set_data_ptr({nullptr, stream_.device()}));
    } catch (const std::exception& error) {
      make_absent(storage,
                  "This tensor outlived its training step, and there was no memory for "
                  "it outside the pool's workspace. " +
                      reason(error));
    }
  }
  pool_.route.copies_wait_for(record_event(stream_));
}

void WorkspaceMemory::move_in(const c10::Storage& storage) const {
  if (storage.device() != stream_.device() || current_stream(storage.device()) != stream_ ||
      storage.nbytes() == 0 || !storage.resizable() ||
      storage.data_ptr().get_deleter() == &Lease::end) {
    return;
  }
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const int64_t room = round_up(bytes, kBlockBytes);
  std::unique_lock lock(books_->mutex);
  const auto offset = books_->free_list.take(room);
  if (!offset) return;
  books_->tenants.emplace(*offset, storage.getWeakStorageImpl());
  lock.unlock();
  c10::DataPtr memory(pool_.arena.address(*offset), new Lease{books_, *offset, room}, &Lease::end,
                      stream_.device());
  const NoInterception hidden;
  copy_storage(pool_.arena.bytes(*offset, bytes), storage);
  storage.set_data_ptr_noswap(std::move(memory));
}

// Autograd leaves its check for writes to any hooks.
class StepInWorkspace::SavedTensor : public torch::autograd::SavedVariableHooks {
 public:
  explicit SavedTensor(StepInWorkspace& step) : step_(step) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    step_.move_if_new(tensor);
    kept_ = tensor.tensor_data();
    version_ = kept_._version();
  }
  at::Tensor call_unpack_hook() override {
    TORCH_CHECK(kept_._version() == version_, "A ", kept_.toString(),
                " that backward needs has been modified by an inplace operation. Use the "
                "out-of-place form of that operator.");
    return kept_;
  }

 private:
  StepInWorkspace& step_;
  at::Tensor kept_;
  int64_t version_ = 0;
};

StepInWorkspace::StepInWorkspace(const WorkspaceMemory& memory, const ModuleTree& tree)
    : memory_(memory), saves_([this] { return std::make_unique<SavedTensor>(*this); }) {
  for (const ModuleTree::Slot* slot : tree.handles()) {
    if (slot->is_parameter && slot->tensor.requires_grad() && slot->tensor.is_leaf())
      after_gradient(slot->tensor, hooked_,
                     [this](const at::Tensor& leaf) { move_if_new(leaf.grad()); });
  }
}

void StepInWorkspace::intercept(OperatorCall& call) {
  const auto note = [&](std::span<const c10::IValue> values, bool is_new) {
    const std::scoped_lock lock(mutex_);
    for_each_storage(values, [&](const c10::Storage& storage) {
      is_new_.try_emplace(storage.getWeakStorageImpl(), is_new);
    });
  };
  note(call.arguments(), false);
  const AtExit leave([before = std::exchange(is_inside_watched_operator, true)] {
    is_inside_watched_operator = before;
  });
  call.proceed();
  note(call.results(), true);
}

void StepInWorkspace::move_if_new(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  std::unique_lock lock(mutex_);
  const auto found = is_new_.find(tensor.storage().getWeakStorageImpl());
  // What an operator saves without having been given it, it has made.
  const bool is_new = found != is_new_.end() ? found->second : is_inside_watched_operator;
  lock.unlock();
  if (is_new) memory_.move_in(tensor.storage());
}

}  // namespace torchrig::detail
