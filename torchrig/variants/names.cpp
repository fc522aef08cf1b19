#include "torchrig/variants/names.h"

#include <algorithm>
#include <array>

namespace torchrig::detail {
namespace {

bool remove_part(std::string& name, const std::string& part) {
  const size_t at = ('.' + name).find('.' + part + '.');
  if (at != std::string::npos) name.erase(at, part.size() + 1);
  return at != std::string::npos;
}

}  // namespace

VariantName::VariantName(std::string_view saved, bool is_of_adapter) {
  constexpr auto kEndings = std::to_array<std::pair<std::string_view, Part>>(
      {{".lora_A.weight", Part::Down},
       {".lora_B.weight", Part::Up},
       {".lora_B.bias", Part::Bias},
       {".lora_embedding_A", Part::Down},
       {".lora_embedding_B", Part::Up},
       {".lora_magnitude_vector", Part::Magnitudes},
       {".lora_magnitude_vector.weight", Part::Magnitudes}});
  if (is_of_adapter && saved.starts_with(kPeftPrefix)) saved.remove_prefix(kPeftPrefix.size());
  target = saved;
  if (!is_of_adapter) return;
  for (const auto& [ending, kind] : kEndings) {
    if (!saved.ends_with(ending)) continue;
    part = kind;
    is_of_embedding = ending.starts_with(".lora_embedding");
    target.replace(target.size() - ending.size(), ending.size(), ".weight");
    return;
  }
  remove_part(target, "base_layer");
  // With "bias": "all", peft also saves the biases of both copies of a module that it trains whole.
  remove_part(target, "modules_to_save");
  if (remove_part(target, "original_module")) part = Part::Unused;
}

std::string VariantName::layer() const {
  const size_t dot = target.rfind('.');
  return target.substr(0, dot == std::string::npos ? 0 : dot);
}

std::string find_prefix(const VariantSource& source, const std::vector<VariantName>& names,
                        const VariantBase& base, const std::optional<std::string>& given) {
  const auto count_placed = [&](const std::string& prefix) {
    return std::ranges::count_if(names, [&](const VariantName& name) {
      return base.find(prefix + name.target).has_value();
    });
  };
  std::string best = given.value_or("");
  if (!best.empty() && !best.ends_with('.')) best += '.';
  auto most = count_placed(best);
  if (most == std::ssize(names)) return best;

  // From both ends, so that a message names the tensor that is amiss, if that is one of them.
  std::vector<std::string> whole;
  for (const auto& slot : base.tree().slots) {
    for (const VariantName* name : {&names.front(), &names.back()}) {
      if (given || !slot.name.ends_with('.' + name->target)) continue;
      const std::string prefix = slot.name.substr(0, slot.name.size() - name->target.size());
      const auto placed = count_placed(prefix);
      if (placed == std::ssize(names) && std::ranges::count(whole, prefix) == 0)
        whole.push_back(prefix);
      if (placed > most) std::tie(best, most) = std::pair(prefix, placed);
    }
  }
  if (whole.size() == 1) return best;
  if (!whole.empty())
    fail_on(source.path, "it is ambiguous where its tensors go: they fit under each of ",
            escape(comma_list(whole, 5)), " in the base. Choose one as the variant's \"prefix\".");
  const auto lost = std::ranges::find_if(
      names, [&](const VariantName& name) { return !base.find(best + name.target); });
  fail_on(source.path, quote(source.tensors[lost - names.begin()].name),
          " has no place: the base has no ", quote(best + lost->target),
          ". Give the variant the base that it was trained on.");
}

}  // namespace torchrig::detail
