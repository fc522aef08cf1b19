#include "torchrig/variants/packing.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "torchrig/cpu/kernels/work.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kPartAlignment = 64;
constexpr auto kParts = std::to_array({&WeightChange::value, &WeightChange::down, &WeightChange::up,
                                       &WeightChange::factors, &WeightChange::bias});

bool is_large(const VariantSource::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes) >= 1 << 16;
}

// As in peft, an update is in float32 on a base with fewer bits.
at::ScalarType dtype_of_part(size_t part, const BaseWeight& base) {
  return part == 0 || base.dtype() == at::kDouble ? base.dtype() : at::kFloat;
}

at::DimVector sizes_of_part(size_t part, const PackedChange& packed, const BaseWeight& base) {
  if (part == 1) return {packed.rows, packed.inputs};
  if (part == 2) return {packed.rows, packed.outputs};
  if (part > 2) return {packed.outputs};
  at::DimVector sizes(base.tensor.sizes());
  if (!sizes.empty()) sizes[0] = packed.rows;
  return sizes;
}

// All of a change that is needed to read it again. It does not keep the base alive.
struct ChangeReader {
  WeightChange read(const std::vector<VariantSource::Tensor>& tensors) const {
    const auto part = [&](const std::optional<size_t>& index) {
      return index ? tensors[*index].read().to(dtype) : at::Tensor();
    };
    if (matched.value) return {.value = part(matched.value)};
    WeightChange change =
        low_rank_change(part(matched.down), part(matched.up), part(matched.bias), matched);
    change.factors = factors;
    return change;
  }

  VariantMatch::Change matched;
  at::ScalarType dtype;
  std::array<int64_t, kParts.size()> offsets = {};
  at::Tensor factors = {};
};

at::Tensor dora_factors(const VariantSource& source, const VariantMatch& match,
                        const ChangeReader& reader, const BaseWeight& base) {
  const at::Device device = base.tensor.device();
  WeightChange change = reader.read(source.tensors);
  change.down = change.down.to(device);
  change.up = change.up.to(device);
  for (const VariantMatch::Change& other : match.changes) {
    if (other.value && other.slot == reader.matched.slot)
      change.value = source.tensors[*other.value].read().to(device, base.dtype());
  }
  const at::Tensor magnitudes = source.tensors[reader.matched.magnitudes.value_or(0)].read();
  return change.factors_for(magnitudes.to(device, reader.dtype), base).cpu();
}

bool equals_base(const VariantSource::Tensor& value, const BaseWeight& base) {
  return is_large(value) && base.quantized_along < 0 && base.tensor.sizes() == value.sizes &&
         at::equal(value.read().to(base.tensor.device(), base.dtype()), base.tensor);
}

}  // namespace

WeightChange low_rank_change(const at::Tensor& lora_a, const at::Tensor& lora_b,
                             const at::Tensor& bias, const VariantMatch::Change& matched) {
  // Both are copies, so a pool or a fully sharded model has brought in what a kernel reads.
  return {.down = lora_a.flatten(1).clone(at::MemoryFormat::Contiguous),
          .up = (lora_b.flatten(1) * matched.scale).t().contiguous(),
          .bias = bias.defined() ? bias * matched.scale : bias,
          .is_transposed = matched.is_transposed};
}

bool needs_base_values(const VariantSource& source, const VariantMatch& match) {
  return std::ranges::any_of(match.changes, [&](const VariantMatch::Change& change) {
    return change.magnitudes || (change.value && is_large(source.tensors[*change.value]));
  });
}

PackedVariant pack_variant(VariantSource source, const VariantMatch& match,
                           const VariantBase& base) {
  const at::NoGradGuard no_grad;
  PackedVariant packed{.layout = {}, .bytes = 0};
  std::vector<ChangeReader> readers;
  readers.reserve(match.changes.size());
  for (const VariantMatch::Change& change : match.changes) {
    const WeightPlace place = base.place_of(change.slot);
    const BaseWeight weight = place.in(base.tree());
    if (change.value && equals_base(source.tensors[*change.value], weight)) continue;
    const auto& first = source.tensors[change.value.value_or(change.down.value_or(0))].sizes;
    PackedChange& entry =
        packed.layout.emplace_back(place, static_cast<int64_t>(change.scope), change.is_transposed,
                                   first.empty() ? 1 : first[0]);
    if (change.up) {
      entry.inputs = c10::multiply_integers(first) / entry.rows;
      entry.outputs = source.tensors[*change.up].sizes[0];
    }
    const std::array given{change.value, change.down, change.up, change.magnitudes, change.bias};
    for (size_t part = 0; part < given.size(); ++part) {
      if (!given[part]) continue;
      const int64_t bytes = c10::multiply_integers(sizes_of_part(part, entry, weight)) *
                            static_cast<int64_t>(at::elementSize(dtype_of_part(part, weight)));
      entry.offsets[part] =
          std::exchange(packed.bytes, packed.bytes + padded(bytes, kPartAlignment));
    }
    ChangeReader& reader =
        readers.emplace_back(change, dtype_of_part(change.value ? 0 : 1, weight), entry.offsets);
    if (change.magnitudes) reader.factors = dora_factors(source, match, reader, weight);
  }
  packed.bytes = std::max(packed.bytes, kPartAlignment);
  for (VariantSource::Tensor& tensor : source.tensors) tensor = {.read = std::move(tensor.read)};
  packed.read = [tensors = std::move(source.tensors), readers = std::move(readers),
                 bytes = packed.bytes] {
    const at::NoGradGuard plain;
    at::Tensor block = at::zeros({bytes}, at::kByte);
    for (const ChangeReader& reader : readers) {
      const WeightChange change = reader.read(tensors);
      for (size_t part = 0; part < kParts.size(); ++part) {
        if (reader.offsets[part] < 0) continue;
        const at::Tensor& values = change.*kParts[part];
        at::from_blob(block.data_ptr<uint8_t>() + reader.offsets[part], values.sizes(),
                      reader.dtype)
            .copy_(values);
      }
    }
    return block;
  };
  return packed;
}

void add_packed(Changes& changes, size_t group, const ModuleTree& base,
                std::span<const PackedChange> layout, void* block, at::Device device) {
  for (const PackedChange& packed : layout) {
    const BaseWeight weight = packed.weight.in(base);
    WeightChange change{.is_transposed = packed.is_transposed != 0};
    for (size_t part = 0; part < kParts.size(); ++part) {
      if (packed.offsets[part] < 0) continue;
      change.*kParts[part] = at::for_blob(static_cast<std::byte*>(block) + packed.offsets[part],
                                          sizes_of_part(part, packed, weight))
                                 .options(at::dtype(dtype_of_part(part, weight)).device(device))
                                 .target_device(device)
                                 .make_tensor();
    }
    changes.add(group, weight, static_cast<ChangeScope>(packed.scope), change);
  }
}

}  // namespace torchrig::detail
