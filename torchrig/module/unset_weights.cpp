#include "torchrig/module/unset_weights.h"

#include <mutex>
#include <unordered_map>

namespace torchrig::detail {
namespace {

struct UnsetWeights {
  struct Mark {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>
        weight;  // Keeps its address from reuse.
    int64_t version;
  };
  std::mutex mutex;
  std::unordered_map<const void*, Mark> marks;
  size_t next_sweep = 64;
};

UnsetWeights& unset_weights() {
  static auto& unset = *new UnsetWeights;  // Never freed: a static's constructor may load a model.
  return unset;
}

}  // namespace

void mark_unset(const at::Tensor& weight) {
  if (weight.is_inference()) return;
  UnsetWeights& unset = unset_weights();
  const std::scoped_lock lock(unset.mutex);
  if (unset.marks.size() >= unset.next_sweep) {
    std::erase_if(unset.marks, [](const auto& entry) { return entry.second.weight.expired(); });
    unset.next_sweep = 64 + (2 * unset.marks.size());
  }
  unset.marks.insert_or_assign(
      weight.unsafeGetTensorImpl(),
      UnsetWeights::Mark{decltype(UnsetWeights::Mark::weight)(weight.getIntrusivePtr()),
                         weight._version()});
}

void renew_unset_marks(const std::vector<const void*>& weights) {
  const std::scoped_lock lock(unset_weights().mutex);
  for (const void* key : weights) {
    const auto found = unset_weights().marks.find(key);
    if (found == unset_weights().marks.end()) continue;
    if (const auto weight = found->second.weight.lock())
      found->second.version = weight->version_counter().current_version();
  }
}

void drop_unset_mark(const void* weight) {
  const std::scoped_lock lock(unset_weights().mutex);
  unset_weights().marks.erase(weight);
}

bool is_unset(const at::Tensor& weight) {
  const std::scoped_lock lock(unset_weights().mutex);
  const auto mark = unset_weights().marks.find(weight.unsafeGetTensorImpl());
  return mark != unset_weights().marks.end() && mark->second.version == weight._version();
}

bool take_unset_mark(const at::Tensor& weight) {
  const std::scoped_lock lock(unset_weights().mutex);
  const auto mark = unset_weights().marks.extract(weight.unsafeGetTensorImpl());
  return mark && mark.mapped().version == weight._version();
}

}  // namespace torchrig::detail
