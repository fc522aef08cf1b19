#include "torchrig/checkpoint/tracked_value.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/comm/current.h"

namespace torchrig::detail {
namespace {

// How much of what it started with a tensor still has.
constexpr std::string_view kSameMemory = "memory";
constexpr std::string_view kSameHandle = "handle";
constexpr std::string_view kRebound = "nothing";

const void* storage_key(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

std::string geometry_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? concat(tensor.storage_offset(), tensor.sizes(), tensor.strides())
                              : "";
}

std::vector<at::Tensor> tensors_of(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// Where this rank has what was on the saving rank's accelerator.
at::Device own_accelerator() {
  if (works_on_cpu()) return at::kCPU;
  const at::Device of_world = current_device();
  return of_world.is_cpu() ? at::accelerator::getAccelerator().value_or(at::kCPU) : of_world;
}

// Null unless it can be made again from the owner alone.
Json describe_view(const at::Tensor& view, const at::Tensor& owner) {
  if (view.is_same(owner)) return "itself";
  if (same_elements(view, owner)) return "detached";
  const int64_t offset = view.storage_offset() - owner.storage_offset();
  if (!owner.is_contiguous() || view.dtype() != owner.dtype() || view.is_conj() || view.is_neg() ||
      offset < 0 || offset + element_span(view.sizes(), view.strides()) > owner.numel()) {
    return nullptr;
  }
  return {{"offset", offset}, {"strides", view.strides().vec()}};
}

// Undefined if the owner is no longer such a tensor.
at::Tensor make_view(const Json& view, const at::Tensor& owner, const at::Tensor& saved) {
  if (view.is_null() || !owner.defined() || owner.dtype() != saved.dtype()) return {};
  if (view.is_string()) {
    if (owner.sizes() != saved.sizes()) return {};
    return view == "itself" ? owner : owner.detach();
  }
  const auto strides = view.at("strides").get<std::vector<int64_t>>();
  const auto offset = view.at("offset").get<int64_t>();
  if (!owner.is_contiguous() || offset + element_span(saved.sizes(), strides) > owner.numel())
    return {};
  return owner.detach().as_strided(saved.sizes(), strides, owner.storage_offset() + offset);
}

}  // namespace

Owners::Owners(const RunTensors& tensors) {
  for (const auto& entry : tensors.entries()) add(entry.key(), entry->tensor);
}

void Owners::add(const std::string& name, const at::Tensor& tensor) {
  if (tensor.has_storage() && by_storage_.emplace(storage_key(tensor), name).second)
    by_name_.emplace(name, tensor);
}

std::string Owners::owner_of(const at::Tensor& tensor) const {
  const auto found = by_storage_.find(storage_key(tensor));
  return found != by_storage_.end() ? found->second : "";
}

at::Tensor Owners::named(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : at::Tensor();
}

TrackedValue::TrackedValue(std::string name, CheckpointPart access, bool is_plain)
    : name_(std::move(name)), access_(std::move(access)), is_plain_(is_plain) {
  note_start();
}

std::string TrackedValue::name_of_tensor(size_t index) const {
  return concat('$', index, '/', name_);
}

void TrackedValue::note_start() {
  if (!is_plain_) return;
  starts_.clear();
  for (const at::Tensor& tensor : tensors_of(get())) {
    Start& start =
        starts_.emplace_back(Start{TensorIdentity(tensor), std::nullopt, geometry_of(tensor)});
    if (tensor.has_storage()) start.storage = tensor.storage().getWeakStorageImpl();
  }
}

bool TrackedValue::may_cover(const at::Tensor& tensor) const {
  return !is_plain_ ||
         std::ranges::any_of(starts_, [&](const Start& start) { return start.handle.is(tensor); });
}

std::string_view TrackedValue::origin_of(const at::Tensor& tensor, size_t index) const {
  if (index >= starts_.size()) return kRebound;
  const auto& [handle, storage, geometry] = starts_[index];
  if (storage && storage->_unsafe_get_target() == storage_key(tensor) &&
      geometry == geometry_of(tensor))
    return kSameMemory;
  return handle.is(tensor) ? kSameHandle : kRebound;
}

void TrackedValue::add_kept(const Json* bindings, Owners& owners) const {
  if (starts_.empty()) return;
  const std::vector<at::Tensor> tensors = tensors_of(get());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool was_kept = bindings == nullptr ||
                          (i < bindings->size() && (*bindings)[i].value("kept", "") == kSameMemory);
    if (was_kept && origin_of(tensors[i], i) == kSameMemory)
      owners.add(name_of_tensor(i), tensors[i]);
  }
}

Json TrackedValue::bindings(const c10::IValue& value, Owners& owners) const {
  Json all = Json::array();
  for (const at::Tensor& tensor : tensors_of(value)) {
    Json binding = Json::object();
    if (tensor.defined() && !tensor.is_cpu()) binding["on_device"] = true;
    if (tensor.defined() && is_plain_) {
      binding["kept"] = origin_of(tensor, all.size());
      if (tensor.requires_grad() && tensor.is_leaf()) binding["requires_grad"] = true;
      if (const std::string owner = owners.owner_of(tensor); !owner.empty()) {
        binding["owner"] = owner;
        binding["view"] = describe_view(tensor, owners.named(owner));
      }
      owners.add(name_of_tensor(all.size()), tensor);
    }
    all.push_back(std::move(binding));
  }
  return all;
}

std::function<void()> TrackedValue::way_back() const {
  try {
    // A set() may write into the tensors that its get() gave.
    const auto copy = [](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.detach().clone() : tensor;
    };
    return [this, before = map_tensors(get(), copy)] { access_.set(before); };
  } catch (const std::exception&) {
    return [this] { fail("The value ", quote(name_), " could not be read beforehand."); };
  }
}

void TrackedValue::require_type_of(const c10::IValue& saved) const {
  if (!is_plain_) return;
  const AtExit put_back([this, before = get()] { access_.set(before); });
  access_.set(saved);
}

at::Tensor TrackedValue::bind(const at::Tensor& saved, const Json& binding,
                              const at::Tensor& present, size_t index, const Owners& owners,
                              Undo* undo) const {
  const bool is_alike =
      present.defined() && present.dtype() == saved.dtype() && present.layout() == saved.layout();
  const std::string present_owner = is_alike ? owners.owner_of(present) : "";
  const bool has_same_shape = is_alike && present.sizes() == saved.sizes();
  // Without a binding, a tensor is taken to have been on its owner if it has the owner's values, or
  // is the owner.
  const bool has_no_binding = !binding.contains("kept");
  if (has_no_binding && has_same_shape && !present_owner.empty() && present.cpu().equal(saved))
    return present;

  const std::string kept = binding.value("kept", std::string(kSameMemory));
  const std::string owner = has_no_binding && owners.named(present_owner).is_same(present)
                                ? present_owner
                                : binding.value("owner", "");
  if (kept == kSameMemory && has_same_shape && present_owner == owner &&
      origin_of(present, index) == kSameMemory) {
    if (undo != nullptr) undo->add(back_up(present));
    overwrite(present, saved);
    return present;
  }
  at::Tensor made = make_view(binding.value("view", Json()), owners.named(owner), saved);
  if (made.defined()) return made;

  // It was given other memory through its handle, and its other handles followed.
  const bool keeps_handle =
      kept != kRebound && is_alike && !owners.named(present_owner).is_same(present);
  if (keeps_handle && present.layout() != at::kStrided) {
    if (undo != nullptr) undo->add(back_up(present));
    overwrite(present, saved);
    return present;
  }
  const bool was_on_device = binding.value("on_device", false);
  const at::Device device = present.defined() ? present.device()
                            : was_on_device   ? own_accelerator()
                                              : at::kCPU;
  const c10::InferenceMode alike(keeps_handle && present.is_inference());
  made = saved.to(device, saved.scalar_type(), false, /*copy=*/true);
  if (!keeps_handle) return made.requires_grad_(binding.value("requires_grad", false));
  auto way_back = replace_data_undoably(present, made);
  if (undo != nullptr) undo->add(std::move(way_back));
  return present;
}

void TrackedValue::restore(const c10::IValue& saved, const Json& bindings, Owners& owners,
                           Undo* undo) const {
  size_t count = 0;
  const auto next_binding = [&] {
    return bindings.is_null() ? Json::object() : bindings.at(count);
  };
  if (!is_plain_) {
    access_.set(map_tensors(saved, [&](const at::Tensor& tensor) {
      const bool was_on_device = next_binding().value("on_device", false);
      ++count;
      return was_on_device ? tensor.to(own_accelerator()) : tensor;
    }));
    return;
  }
  const c10::IValue before = get();
  if (undo != nullptr) undo->add([this, before] { access_.set(before); });
  const std::vector<at::Tensor> present = tensors_of(before);
  access_.set(map_tensors(saved, [&](const at::Tensor& tensor) {
    const at::Tensor now = count < present.size() ? present[count] : at::Tensor();
    at::Tensor bound =
        tensor.defined() ? bind(tensor, next_binding(), now, count, owners, undo) : tensor;
    owners.add(name_of_tensor(count++), bound);
    return bound;
  }));
}

}  // namespace torchrig::detail
