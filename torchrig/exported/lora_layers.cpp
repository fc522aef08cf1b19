#include "torchrig/exported/lora_layers.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include <ATen/ATen.h>
#include <torch/nn/init.h>

#include "torchrig/core/frozen.h"
#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/graph/operators.h"
#include "torchrig/module/described_layer.h"
#include "torchrig/module/digest.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/variants/names.h"
#include "torchrig/variants/packing.h"

namespace torchrig::detail {
namespace {

bool is_chosen(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return name.ends_with('.' + pattern) || ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

bool is_adaptable(const VariantBase& base, size_t slot) {
  const std::string& type = base.class_of(slot);
  return base.tree().slots[slot].key == "weight" && base.tree().slots[slot].tensor.dim() >= 2 &&
         (base.is_of_embedding(slot) || type.ends_with("Linear") ||
          has_word("Conv1D Conv1d Conv2d Conv3d", type));
}

// It draws what peft draws and drops too, so that one seed gives both the same values.
void add_first_values(NamedTensors& tensors, const std::string& layer, const VariantBase& base,
                      size_t slot, const LoraOptions& options) {
  std::vector<int64_t> sizes = base.tree().slots[slot].tensor.sizes().vec();
  const bool is_embedding = base.is_of_embedding(slot);
  if (is_embedding || base.class_of(slot) == "Conv1D") std::swap(sizes[0], sizes[1]);
  const int64_t outputs = std::exchange(sizes[0], options.r);
  const at::Tensor down = at::empty(sizes, at::kFloat);
  std::ranges::fill(sizes, 1);
  sizes[0] = outputs;
  sizes[1] = options.r;
  const at::Tensor up = at::empty(sizes, at::kFloat);
  for (const at::Tensor& part : {down, up}) is_embedding ? part.normal_() : part.uniform_();
  if (is_embedding) {
    tensors.insert(layer + ".lora_embedding_A", down.zero_());
    tensors.insert(layer + ".lora_embedding_B", up.normal_());
  } else {
    tensors.insert(layer + ".lora_A.weight", torch::nn::init::kaiming_uniform_(down, std::sqrt(5)));
    tensors.insert(layer + ".lora_B.weight", up.zero_());
  }
  if (!options.use_dora) return;
  const at::Tensor weight = base.place_of(slot).in(base.tree()).values().to(at::kFloat);
  const at::Tensor rows =
      is_embedding || base.class_of(slot) == "Conv1D" ? weight.t() : weight.flatten(1);
  const at::Tensor lengths = at::linalg_vector_norm(rows, 2, at::IntArrayRef{1});
  sizes[0] = 1;
  sizes[1] = outputs;
  tensors.insert(layer + ".lora_magnitude_vector",
                 sizes.size() > 2 ? lengths.view(sizes) : lengths);
}

// Registers a parameter under peft's name for it, which may be that of a submodule's.
at::Tensor add_parameter(torch::nn::Module& layer, const std::string& name,
                         const at::Tensor& values) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) return layer.register_parameter(name, values);
  const std::string key = name.substr(0, dot);
  if (!layer.named_children().contains(key))
    layer.register_module(key, std::make_shared<DescribedLayer>("LoraMatrix"));
  return layer.named_children()[key]->register_parameter(name.substr(dot + 1), values);
}

std::array<std::optional<size_t>, 4> parts_of(const VariantMatch::Change& change) {
  return {change.down, change.up, change.magnitudes, change.bias};
}

}  // namespace

void LoraLayers::add(const LoraOptions& options) {
  if (!layers_.empty()) fail("The module has an adapter already. Load the program again.");
  if (options.r < 1 || options.r > 1 << 20) fail("LoraOptions::r must be from 1 to 1048576.");
  const at::NoGradGuard no_grad;
  const std::string prefix = options.prefix.empty() || options.prefix.ends_with('.')
                                 ? options.prefix
                                 : options.prefix + '.';
  const ModuleTree& tree = base_.tree();
  const auto is_saved_whole = [&](size_t node) {
    for (; node != 0; node = tree.nodes[node].parent) {
      const std::string& name = tree.nodes[node].name;
      if (name.starts_with(prefix) && std::ranges::any_of(options.modules_to_save, [&](auto& end) {
            return ('.' + name.substr(prefix.size())).ends_with('.' + end);
          }))
        return true;
    }
    return false;
  };
  NamedTensors tensors;
  std::vector<std::string> layers;
  std::vector<std::string> saved;
  bool has_columns = false;
  for (size_t i = 0; i < tree.slots.size(); ++i) {
    const ModuleTree::Slot& slot = tree.slots[i];
    const std::string& layer = tree.nodes[slot.node].name;
    if (!layer.starts_with(prefix) || layer.empty() || !slot.is_persistent) continue;
    if (is_saved_whole(slot.node)) {
      tensors.insert(slot.name.substr(prefix.size()), slot.tensor);
      saved.push_back(slot.name);
    } else if (is_adaptable(base_, i) &&
               is_chosen(options.target_modules, layer.substr(prefix.size()))) {
      add_first_values(tensors, layers.emplace_back(layer.substr(prefix.size())), base_, i,
                       options);
      has_columns = has_columns || base_.class_of(i) == "Conv1D";
    }
  }
  for (const std::string& pattern : options.target_modules) {
    if (std::ranges::none_of(layers,
                             [&](const auto& layer) { return is_chosen({pattern}, layer); }))
      fail("The exported program runs no linear layer, embedding or convolution that matches ",
           quote(pattern), ". summary() lists those that it has.");
  }
  for (const std::string& end : options.modules_to_save) {
    if (std::ranges::none_of(
            saved, [&](auto& name) { return ('.' + name).find('.' + end + '.') != name.npos; }))
      fail("The exported program has no module with weights that ends with ", quote(end),
           ". summary() lists those that it has.");
  }
  if (layers.empty()) fail("LoraOptions::target_modules is empty. Name the layers to adapt.");
  const Json config{{"peft_type", "LORA"},
                    {"target_modules", layers},
                    {"r", options.r},
                    {"lora_alpha", options.lora_alpha},
                    {"use_rslora", options.use_rslora},
                    {"use_dora", options.use_dora},
                    {"fan_in_fan_out", has_columns},
                    {"modules_to_save",
                     options.modules_to_save.empty() ? Json() : Json(options.modules_to_save)}};
  VariantSource source =
      VariantSource::of(tensors, LoraConfig(dump_json(config, 2) + '\n', "LoraOptions"));
  source.path = "add_lora()";
  install(source, match_variant(source, base_, prefix));
}

void LoraLayers::load(const std::filesystem::path& folder, const VariantOptions& options) {
  const VariantSource source = VariantSource::read(folder);
  if (!source.lora) fail_on(source.path, "it is no adapter. Read such a file with load().");
  const VariantMatch match = match_variant(source, base_, options.prefix);
  for (const auto& slot : base_.tree().slots)
    require_unsharded(slot.tensor, slot.name, "Load the adapter before fully_shard().");
  if (source.base_digest && !options.follow_base)
    require_digest(*source.base_digest, BaseDigests(base_, false).without(match.replaced(base_)),
                   source.path, "set VariantOptions::follow_base");
  install(source, match);
}

void LoraLayers::require_room_for(const VariantSource& source, const VariantMatch& match) const {
  size_t next = 0;
  bool is_as_before = true;
  for (const VariantMatch::Change& change : match.changes) {
    const ModuleTree::Slot& slot = base_.tree().slots[change.slot];
    require_unfrozen(slot.tensor);
    if (change.value) {
      require_unpooled(slot.tensor, slot.name);
      if (change.scope != ChangeScope::All || base_.place_of(change.slot).quantized_along >= 0 ||
          slot.tensor.sizes() != source.tensors[*change.value].sizes)
        fail_on(source.path, "it replaces ", quote(slot.name),
                ", which in this program is tied, quantized or of another shape. Export a model "
                "that has such a tensor of its own, or serve the adapter as a variant.");
    } else if (!layers_.empty()) {
      is_as_before =
          is_as_before && next < layers_.size() && layers_[next].matched.slot == change.slot &&
          std::ranges::equal(
              parts_of(change), layers_[next].parts,
              [&](auto index, auto& part) {
                return index ? part.defined() && part.sizes() == source.tensors[*index].sizes
                             : !part.defined();
              });
      ++next;
    }
  }
  if (!is_as_before ||
      (!layers_.empty() && (next != layers_.size() || match.replaced(base_) != replaced_)))
    fail_on(
        source.path,
        "the module has an adapter for other layers, or of other ranks. Load the program again.");
}

void LoraLayers::install(const VariantSource& source, const VariantMatch& match) {
  require_room_for(source, match);
  const c10::InferenceMode trainable(false);
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> values;
  values.reserve(source.tensors.size());
  for (const auto& tensor : source.tensors) values.push_back(tensor.read());
  if (source.file) source.file->require_unchanged();

  const bool is_first = config_.empty();
  const ModuleTree& tree = base_.tree();
  for (size_t i = 0; is_first && i < tree.slots.size(); ++i) {
    if (counts_in_digest(tree.slots[i]) && !tree.slots[i].is_parameter &&
        !tree.slots[i].tensor.is_meta())
      statistics_[i] = digest_of(tree.slots[i].tensor);
    if (tree.slots[i].tensor.requires_grad()) tree.slots[i].tensor.requires_grad_(false);
  }
  size_t next = 0;
  for (const VariantMatch::Change& change : match.changes) {
    const ModuleTree::Slot& slot = tree.slots[change.slot];
    if (change.value) {
      slot.tensor.copy_(values[*change.value]);
      if (change.is_trained && slot.is_parameter && slot.tensor.is_floating_point())
        slot.tensor.requires_grad_(true);
      continue;
    }
    if (is_first) layers_.emplace_back();
    Layer& layer = layers_[next++];
    layer.matched = change;
    const auto given = parts_of(change);
    for (size_t part = 0; part < given.size(); ++part) {
      if (!given[part]) continue;
      const size_t index = given[part].value_or(0);
      const std::string& name = source.tensors[index].name;
      const auto dtype = slot.tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
      if (is_first) {
        layer.parts[part] = add_parameter(
            *tree.nodes[slot.node].module.native(),
            part == 2 ? "lora_magnitude_vector" : name.substr(name.rfind(".lora_") + 1),
            at::empty(
                values[index].sizes(),
                at::dtype(dtype).device(slot.tensor.is_meta() ? at::kCPU : slot.tensor.device())));
      }
      layer.parts[part].copy_(values[index]);
    }
  }
  replaced_ = match.replaced(base_);
  config_ = source.lora ? source.lora->text() : "";
  prefix_ = match.prefix;
}

void LoraLayers::save(const std::filesystem::path& folder, const Json& description) const {
  const ModuleTree tree(base_.tree().nodes[0].module);
  std::unordered_set<const void*> own;
  std::unordered_set<std::string> adapted;
  for (const Layer& layer : layers_) {
    for (const at::Tensor& part : layer.parts) own.insert(part.unsafeGetTensorImpl());
    adapted.insert(base_.tree().nodes[base_.tree().slots[layer.matched.slot].node].name);
  }
  std::unordered_set<const void*> replaced;
  for (const size_t slot : replaced_)
    replaced.insert(base_.tree().slots[slot].tensor.unsafeGetTensorImpl());
  for (const auto& [slot, digest] : statistics_) {
    const at::Tensor& tensor = base_.tree().slots[slot].tensor;
    if (digest_of(tensor.clone()) != digest) replaced.insert(tensor.unsafeGetTensorImpl());
  }

  // With whatever else the caller has made trainable.
  std::unordered_map<std::string, std::string> names;
  std::vector<bool> is_saved;
  for (const ModuleTree::Slot& slot : tree.slots) {
    const bool is_own = own.contains(slot.tensor.unsafeGetTensorImpl());
    is_saved.push_back(is_own || slot.tensor.requires_grad() ||
                       replaced.contains(slot.tensor.unsafeGetTensorImpl()));
    if (!is_saved.back()) continue;
    if (!slot.name.starts_with(prefix_))
      fail(quote(slot.name), " is trainable, but lies outside ", quote(prefix_),
           ", so peft has no place for it. Add the adapter with no prefix.");
    std::string name = slot.name.substr(prefix_.size());
    if (!is_own && adapted.contains(tree.nodes[slot.node].name))
      name.insert(name.size() - slot.key.size(), "base_layer.");
    names.emplace(slot.name, std::string(kPeftPrefix) + name);
  }
  Metadata metadata;
  record_base_digest(tree, is_saved, metadata);
  std::error_code ignored;  // Opening a file in it gives the reason.
  std::filesystem::create_directories(folder, ignored);
  torchrig::save(
      tree.nodes[0].module, folder / kVariantFiles[0],
      {.metadata = metadata, .rename = [&](const std::string& name) { return names[name]; }});
  const std::filesystem::path config = folder / kAdapterConfig;
  // A server would load the variant once more for a config that is written again.
  if (!FileStamp::of(config) || InputFile(config).read(0, FileStamp::of(config).size) != config_) {
    AtomicFile file(config);
    file.write(config_);
    file.commit();
  }
  // It comes last, since it makes the folder a variant.
  if (!FileStamp::of(folder / "model.json")) write_json(description, folder / "model.json");
}

WeightChange LoraLayers::change_of(const Layer& layer) const {
  const auto& [down, up, magnitudes, bias] = layer.parts;
  WeightChange change = low_rank_change(down, up, bias, layer.matched);
  if (magnitudes.defined())
    change.factors =
        change.factors_for(magnitudes, base_.place_of(layer.matched.slot).in(base_.tree()));
  return change;
}

std::shared_ptr<const Changes> LoraLayers::changes() const {
  const auto changes = std::make_shared<Changes>();
  for (const Layer& layer : layers_) {
    changes->add(0, base_.place_of(layer.matched.slot).in(base_.tree()), layer.matched.scope,
                 change_of(layer));
  }
  return changes;
}

std::unordered_map<const void*, at::Tensor> LoraLayers::merged() const {
  std::unordered_map<const void*, at::Tensor> all;
  for (const Layer& layer : layers_) {
    const ModuleTree::Slot& slot = base_.tree().slots[layer.matched.slot];
    require_unsharded(slot.tensor, slot.name, "Write the adapter with save_lora().");
    if (!base_.tied_to(layer.matched.slot).empty() || layer.matched.bias)
      fail("The adapter of ", quote(slot.name),
           " cannot be merged, since that is tied to another weight, or the adapter has a bias. "
           "Write it with save_lora().");
    all.emplace(slot.tensor.unsafeGetTensorImpl(),
                change_of(layer).merged_with(base_.place_of(layer.matched.slot).in(base_.tree())));
  }
  return all;
}

}  // namespace torchrig::detail
