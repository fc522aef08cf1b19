#include "torchrig/variants/matching.h"

#include <algorithm>

#include "torchrig/core/tensors.h"
#include "torchrig/variants/names.h"

namespace torchrig::detail {
namespace {

using Change = VariantMatch::Change;

class VariantMatcher {
 public:
  VariantMatcher(const VariantSource& source, const VariantBase& base)
      : source_(source), base_(base), slots_(base.tree().slots) {}

  VariantMatch match(const std::optional<std::string>& prefix) {
    if (source_.tensors.empty()) reject("it has no tensors. Save the variant again.");
    for (const auto& tensor : source_.tensors)
      names_.emplace_back(tensor.name, source_.lora.has_value());
    match_.prefix = find_prefix(source_, names_, base_, prefix);
    for (size_t i = 0; i < names_.size(); ++i) add_tensor(i);
    for (auto& entry : updates_) {
      if (source_.lora) add_update(entry.second, *source_.lora);
    }
    for (auto& entry : values_) add_value(entry.second);
    if (source_.lora) require_saved_modules();
    for (size_t i = 0; i < base_.stated().methods.size(); ++i) add_method(i);
    if (!match_.methods.empty() && !is_read_)
      reject("the base's program reads none of the tensors that it changes, such as ",
             quote(source_.tensors[0].name), ". Export a method that uses them.");
    return std::move(match_);
  }

 private:
  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail_on(source_.path, parts...);
  }

  template <typename... Parts>
  [[noreturn]] void reject_tensor(size_t index, const Parts&... parts) const {
    reject(quote(source_.tensors[index].name), parts...);
  }

  // As the variant calls it.
  std::string layer_of(size_t slot) const {
    const std::string& name = base_.tree().nodes[slots_[slot].node].name;
    return name.substr(std::min(name.size(), match_.prefix.size()));
  }

  void add_tensor(size_t index) {
    using enum VariantName::Part;
    const VariantName& name = names_[index];
    if (name.part == Unused) return;
    const size_t slot = base_.find(match_.prefix + name.target).value_or(0);
    Change& change = (name.part == Value ? values_ : updates_)[slot];
    change.slot = slot;
    std::optional<size_t>& part = name.part == Value  ? change.value
                                  : name.part == Down ? change.down
                                  : name.part == Up   ? change.up
                                  : name.part == Bias ? change.bias
                                                      : change.magnitudes;
    part = part.value_or(index);
    const at::ScalarType dtype = base_.place_of(slot).in(base_.tree()).dtype();
    const at::ScalarType own = source_.tensors[index].dtype;
    if (name.part == Value && !at::isFloatingType(dtype)
            ? own != dtype
            : !at::isFloatingType(own) || !at::isFloatingType(dtype))
      reject_tensor(index, " is ", dtype_name(own), ", but the base computes with ",
                    dtype_name(dtype), " there. Save it so.");
  }

  void require_shape(std::optional<size_t> index, const std::vector<int64_t>& sizes,
                     const char* why) const {
    if (index && source_.tensors[*index].sizes != sizes)
      reject_tensor(*index, " has shape ", at::IntArrayRef(source_.tensors[*index].sizes), ", but ",
                    why, ' ', at::IntArrayRef(sizes),
                    ". Give the variant the base and the config that it was trained with.");
  }

  // A tie between an embedding and another layer is told apart by the operator, and no other is.
  void require_own_use(size_t index, size_t slot, bool replaces) const {
    for (const size_t other : base_.tied_to(slot)) {
      const auto& nodes = base_.tree().nodes;
      // An exported program names the class of each module that it runs.
      const bool is_unused = !base_.stated().methods.empty() && base_.class_of(other) == "Module";
      if (is_unused || base_.is_of_embedding(other) != base_.is_of_embedding(slot) ||
          nodes[slots_[other].node].module == nodes[slots_[slot].node].module ||
          (replaces && values_.contains(other)))
        continue;
      reject_tensor(index, " is for one layer, whose weight is tied to ", quote(slots_[other].name),
                    " in the base. Untie them there, or merge the adapter into its model.");
    }
  }

  void add_update(Change change, const LoraConfig& config) {
    const std::string layer = layer_of(change.slot);
    const size_t any = change.down.value_or(
        change.up.value_or(change.magnitudes.value_or(change.bias.value_or(0))));
    if (!config.targets(layer))
      reject_tensor(any, " is for a layer that ", kAdapterConfig,
                    " does not choose. Use the config that was saved with it.");
    const bool is_embedding = names_[any].is_of_embedding;
    if (!base_.stated().methods.empty() && base_.class_of(change.slot) == "Module" &&
        !base_.tied_to(change.slot).empty())
      reject_tensor(any, " is for ", quote(layer),
                    ", which the program never runs, though it runs layers that are tied to it. "
                    "Adapt those.");
    const auto require = [&](const std::optional<size_t>& part, bool is_wanted, const char* name) {
      if (part && !is_wanted) reject_tensor(*part, " has no place, by ", kAdapterConfig, '.');
      if (!part && is_wanted)
        reject_tensor(any, " lacks its ", name, " in ", quote(layer), ". Save the adapter again.");
    };
    require(change.down, true, "lora_A");
    require(change.up, true, "lora_B");
    require(change.magnitudes, config.use_dora, "lora_magnitude_vector");
    require(change.bias, config.lora_bias, "lora_B.bias");

    const auto value = values_.find(change.slot);
    std::vector<int64_t> sizes = value != values_.end()
                                     ? source_.tensors[value->second.value.value_or(0)].sizes
                                     : slots_[change.slot].tensor.sizes().vec();
    // peft goes by the layer's class, whatever fan_in_fan_out says.
    const std::string& type = base_.class_of(change.slot);
    change.is_transposed =
        is_embedding || type == "Conv1D" ||
        (config.fan_in_fan_out && !type.ends_with("Linear") && sizes.size() == 2);
    if (sizes.size() < 2 || (sizes.size() > 2 && (change.is_transposed || change.bias)) ||
        type.starts_with("ConvTranspose") ||
        (is_embedding ? type.ends_with("Linear") : base_.is_of_embedding(change.slot)))
      reject_tensor(any, " does not fit ", quote(layer), ", which is a ", escape(type),
                    " with a weight of shape ", at::IntArrayRef(sizes),
                    change.bias ? ", and takes no \"lora_bias\"." : ".");
    if (change.is_transposed) std::swap(sizes[0], sizes[1]);
    require_update_shapes(change, sizes, config.rank_of(layer));
    require_own_use(any, change.slot, false);
    change.scope = is_embedding ? ChangeScope::Lookups : ChangeScope::Others;
    change.scale = config.scale_of(layer);
    match_.changes.push_back(change);
  }

  // `sizes` are the weight's, with its outputs first.
  void require_update_shapes(const Change& change, std::vector<int64_t> sizes, int64_t rank) const {
    constexpr const char* kWhy = "the base's layer and the config's rank need";
    const int64_t outputs = std::exchange(sizes[0], rank);
    require_shape(change.down, sizes, kWhy);
    std::ranges::fill(sizes, 1);
    sizes[1] = outputs;
    require_shape(change.magnitudes, sizes.size() > 2 ? sizes : std::vector{outputs}, kWhy);
    require_shape(change.bias, {outputs}, kWhy);
    sizes[0] = std::exchange(sizes[1], rank);
    require_shape(change.up, sizes, kWhy);
  }

  bool is_in_saved_module(size_t slot) const {
    for (size_t node = slots_[slot].node; source_.lora && node != 0;
         node = base_.tree().nodes[node].parent) {
      const std::string& name = base_.tree().nodes[node].name;
      if (name.starts_with(match_.prefix) &&
          source_.lora->saves_whole(name.substr(match_.prefix.size())))
        return true;
    }
    return false;
  }

  void add_value(Change change) {
    const size_t index = change.value.value_or(0);
    const size_t slot = change.slot;
    change.is_trained = is_in_saved_module(slot) || slots_[slot].key == "bias";
    // peft trains a copy of such a module, which is tied to nothing.
    if (is_in_saved_module(slot) && !base_.tied_to(slot).empty()) {
      require_own_use(index, slot, true);
      change.scope = base_.is_of_embedding(slot) ? ChangeScope::Lookups : ChangeScope::Others;
    }
    std::vector<int64_t> sizes = slots_[slot].tensor.sizes().vec();
    const std::vector<int64_t>& own = source_.tensors[index].sizes;
    if (!own.empty() && own.size() == sizes.size() && own[0] > 0 && can_resize(slot, own[0]))
      sizes[0] = own[0];
    if (!own.empty() && own != sizes && own.size() == sizes.size() &&
        std::equal(own.begin() + 1, own.end(), sizes.begin() + 1))
      reject_tensor(
          index, " has shape ", at::IntArrayRef(own), ", but the base needs ",
          at::IntArrayRef(sizes),
          ". Only a table that is not int8, and a last layer whose weight and bias agree, may have "
          "another first size, and not in a program that has that number in it, as one may after "
          "run_decompositions(). Export a base with this size.");
    require_shape(index, sizes, "the base needs");
    const bool is_repeated = std::ranges::any_of(base_.tied_to(slot), [&](size_t other) {
      return other < slot && values_.contains(other) && !is_in_saved_module(other) &&
             !is_in_saved_module(slot);
    });
    if (!is_repeated) match_.changes.push_back(change);
  }

  // For a table, and for a head whose weight and bias agree.
  bool can_resize(size_t slot, int64_t size) const {
    const at::Tensor& tensor = slots_[slot].tensor;
    if (tensor.size(0) == size) return true;
    const std::string start = slots_[slot].name.substr(0, slots_[slot].name.rfind('.') + 1);
    const std::optional<size_t> weight = base_.find(start + "weight");
    const std::optional<size_t> bias = base_.find(start + "bias");
    if (!weight || slots_[*weight].tensor.dim() != 2 || (slot != weight && slot != bias))
      return false;
    for (const std::optional<size_t>& part : {weight, bias}) {
      const auto given = part ? values_.find(*part) : values_.end();
      if (part && (given == values_.end() ||
                   source_.tensors[given->second.value.value_or(0)].sizes.empty() ||
                   source_.tensors[given->second.value.value_or(0)].sizes[0] != size))
        return false;
    }
    // The scales of an int8 table are looked up too, and have the base's rows.
    if (base_.is_of_embedding(slot) && base_.place_of(slot).scales >= 0) return false;
    for (size_t method = 0; method < base_.stated().methods.size(); ++method) {
      if (!base_.use_of(method, slot).can_resize) return false;
    }
    // With no graph to ask, the head is the module's last layer.
    return !base_.stated().methods.empty() || base_.is_of_embedding(slot) ||
           slots_.back().node == slots_[slot].node;
  }

  // Else it would answer with the base's head.
  void require_saved_modules() const {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (slots_[slot].is_parameter && !values_.contains(slot) && is_in_saved_module(slot))
        reject("it lacks ", quote(slots_[slot].name.substr(match_.prefix.size())),
               ", which is among its modules_to_save. Save the adapter again.");
    }
  }

  void add_method(size_t index) {
    const StatedWeights::Method& stated = base_.stated().methods[index];
    VariantMatch::Method& method = match_.methods.emplace_back(stated.name);
    for (const Change& change : match_.changes) {
      const WeightUse& use = base_.use_of(index, change.slot);
      const size_t tensor = change.value.value_or(change.down.value_or(0));
      const std::string& name = slots_[change.slot].name;
      if (use.is_written)
        reject_tensor(tensor, " is state that the base's program writes to. Leave it out.");
      is_read_ =
          is_read_ || (change.scope == ChangeScope::Lookups ? use.is_looked_up : use.is_read);
      const std::vector<int64_t>& sizes = source_.tensors[tensor].sizes;
      const bool is_resized = change.value && change.scope != ChangeScope::Lookups &&
                              slots_[change.slot].tensor.sizes() != sizes;
      for (const size_t output : is_resized ? use.outputs : std::vector<size_t>())
        method.widths[stated.outputs.at(output)] = sizes[0];
      if (!use.is_by_row) {
        method.why_alone = quote(name) + " is not used row by row";
      } else if (is_resized && !use.can_pad) {
        method.why_alone = quote(name) + " has another number of labels, which are not kept apart";
      }
    }
  }

  const VariantSource& source_;
  const VariantBase& base_;
  const std::vector<ModuleTree::Slot>& slots_;
  std::vector<VariantName> names_;
  // Both by slot.
  std::map<size_t, Change> values_;
  std::map<size_t, Change> updates_;
  VariantMatch match_;
  bool is_read_ = false;
};

}  // namespace

std::vector<size_t> VariantMatch::replaced(const VariantBase& base) const {
  std::vector<size_t> slots;
  for (const Change& change : changes) {
    if (change.value) slots.push_back(base.tree().slots[change.slot].first);
  }
  return slots;
}

VariantMatch match_variant(const VariantSource& source, const VariantBase& base,
                           const std::optional<std::string>& prefix) {
  return VariantMatcher(source, base).match(prefix);
}

void require_digest(uint64_t digest, const std::array<uint64_t, 2>& of_base,
                    const std::filesystem::path& path, const char* cure) {
  if (std::ranges::count(of_base, digest) == 0)
    fail_on(path,
            "its base has other weights than those that it was made for. Give it that base, or "
            "train it on this one. If it is right on both, ",
            cure, '.');
}

}  // namespace torchrig::detail
