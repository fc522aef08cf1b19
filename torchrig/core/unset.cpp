#include "torchrig/core/unset.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <unordered_set>

#include <ATen/ops/from_blob.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/ownership.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

std::atomic<int64_t> unset_count = 0;

// Guards all UnsetWeights.
std::mutex& unset_mutex() {
  static auto& mutex = *new std::mutex;
  return mutex;
}

}  // namespace

// The weight's storage owns this, and drops it on getting other memory.
struct UnsetWeight : std::enable_shared_from_this<UnsetWeight>, Immovable {
  explicit UnsetWeight(const at::Tensor& tensor)
      : storage(tensor.storage().getWeakStorageImpl()),
        handle(tensor),
        name(concat("a weight of shape ", tensor.sizes())),
        numel(tensor.numel()),
        element_size(tensor.element_size()) {
    ++unset_count;
  }

  ~UnsetWeight() {
    --unset_count;
    if (const at::Tensor tensor = handle.lock(); tensor.defined() && !is_unset(tensor))
      intercept_always(tensor, false);
  }

  std::string complaint(bool with_others) const {
    std::vector<std::string> names{name};
    std::unordered_set<std::string> seen{name};
    for (size_t i = 0; with_others && model && i < model->size(); ++i) {
      const auto other = (*model)[i].lock();
      if (other && seen.insert(other->name).second) names.push_back(other->name);
    }
    return concat("No values were given to ", comma_list(names, 20),
                  " after SkipInit skipped the initialisation. load() them, call "
                  "reset_parameters() on their layers, or build those outside the scope.");
  }

  void close() { make_absent(c10::Storage(storage.lock()), complaint(false), shared_from_this()); }

  // The flags of a view's elements.
  at::Tensor flags_of(const at::Tensor& view) {
    if (!written.defined()) {
      // Pages of calloc() cost nothing until they are written, and mostly one row is.
      written = at::from_blob(std::calloc(numel, 1), {numel}, &std::free, at::kBool);
    }
    return written.as_strided(view.sizes(), view.strides(), view.storage_offset());
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  TensorIdentity handle;
  std::string name;
  std::shared_ptr<std::vector<std::weak_ptr<UnsetWeight>>> model;
  int64_t numel;
  int64_t element_size;
  at::DataPtr memory;
  /// From the first write to a part on: a flag for each element, and how many are set.
  at::Tensor written;
  int64_t written_count = 0;
  int accesses = 0;
  std::optional<Ownership> ownership;
};

namespace {

std::shared_ptr<UnsetWeight> find_unset(const at::Tensor& tensor) {
  if (!any_is_unset()) return nullptr;
  const auto found = Ownership::find<std::weak_ptr<UnsetWeight>>(tensor);
  return found ? found->lock() : nullptr;
}

}  // namespace

bool mark_unset(const at::Tensor& tensor, const at::Tensor& like) {
  const std::scoped_lock lock(unset_mutex());
  if (const auto known = find_unset(tensor)) {
    known->written.reset();
    known->written_count = 0;
    return true;
  }
  if (!tensor.has_storage() || tensor.is_meta() || tensor.numel() == 0 ||
      !fills_its_storage(tensor) || is_absent(tensor.storage()) || Ownership::has_any(tensor))
    return false;
  const auto weight = std::make_shared<UnsetWeight>(tensor);
  if (const auto source = find_unset(like)) {
    weight->name = source->name;
    weight->model = source->model;
    if (weight->model) weight->model->push_back(weight);
  }
  weight->memory = tensor.storage().set_data_ptr({nullptr, tensor.device()});
  weight->ownership.emplace(tensor.storage(), std::weak_ptr(weight));
  weight->close();
  intercept_always(tensor, true);
  return true;
}

bool any_is_unset() {
  return unset_count > 0;
}

bool is_unset(const at::Tensor& tensor) {
  return find_unset(tensor) != nullptr;
}

bool lacks_values(const at::Tensor& tensor) {
  const auto weight = find_unset(tensor);
  if (!weight || tensor.numel() == 0) return false;
  const std::scoped_lock lock(unset_mutex());
  if (weight->written_count == weight->numel) return false;
  const NoInterception hidden;
  const c10::InferenceMode any_flags;
  return tensor.numel() > weight->written_count || tensor.element_size() != weight->element_size ||
         !weight->flags_of(tensor).all().item<bool>();
}

void require_values(const at::Tensor& tensor) {
  if (!lacks_values(tensor)) return;
  const std::scoped_lock lock(unset_mutex());
  if (const auto weight = find_unset(tensor)) fail_as(Error::Kind::Unset, weight->complaint(true));
}

void name_unset(const std::vector<std::pair<std::string, at::Tensor>>& named) {
  const std::scoped_lock lock(unset_mutex());
  const auto model = std::make_shared<std::vector<std::weak_ptr<UnsetWeight>>>();
  for (const auto& [name, tensor] : named) {
    const auto weight = find_unset(tensor);
    if (!weight || weight->model == model) continue;
    weight->name = quote(name);
    if (weight->accesses == 0) weight->close();
    weight->model = model;
    model->push_back(weight);
  }
}

UnsetAccess::UnsetAccess(at::TensorList tensors) {
  if (!any_is_unset()) return;
  const std::scoped_lock lock(unset_mutex());
  for (const at::Tensor& tensor : tensors) {
    const auto weight = find_unset(tensor);
    if (!weight) continue;
    weights_.push_back(weight);
    if (weight->accesses++ == 0) make_present(tensor.storage(), weight->memory.get(), weight);
  }
}

UnsetAccess::~UnsetAccess() {
  for (const auto& weight : weights_) {
    const std::scoped_lock lock(unset_mutex());
    const c10::Storage storage(weight->storage.lock());
    // An operator may have resized its `out`.
    if (--weight->accesses > 0 || !storage || storage.data() != weight->memory.get()) continue;
    if (weight->written_count < weight->numel) {
      weight->close();
    } else {
      storage.set_data_ptr_noswap(std::move(weight->memory));
    }
  }
}

void UnsetAccess::mark_written(at::TensorList tensors) {
  if (weights_.empty()) return;
  const std::scoped_lock lock(unset_mutex());
  const NoInterception hidden;
  const c10::InferenceMode any_flags;
  for (const at::Tensor& tensor : tensors) {
    const auto weight = find_unset(tensor);
    if (!weight || weight->written_count == weight->numel) continue;
    if (fills_its_storage(tensor)) {
      weight->written_count = weight->numel;
    } else if (tensor.element_size() == weight->element_size) {
      const at::Tensor flags = weight->flags_of(tensor);
      weight->written_count += flags.numel() - flags.count_nonzero().item<int64_t>();
      flags.fill_(true);
    }
  }
}

}  // namespace torchrig::detail
