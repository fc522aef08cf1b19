#include "torchrig/exported/quantized_file.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/cpu/kernels/layer_kernels.h"
#include "torchrig/exported/model.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/inference/quantization.h"
#include "torchrig/module/digest.h"

namespace torchrig::detail {
namespace {

// With a shorter one, the scales would take much of what is saved.
constexpr int64_t kLeastQuantizedDepth = 8;

// The names of the weights that can be quantized, each with the dimension of its blocks.
std::map<std::string, int64_t> choose_weights(const ExportedModel& model, at::ScalarType dtype) {
  std::map<std::string, std::pair<const StoredTensor*, std::optional<int64_t>>> by_record;
  const auto use = [&](const Pt2Archive::Payload& payload, std::optional<int64_t> dimension) {
    const StoredTensor& stored = payload.stored;
    auto& [first, known] =
        by_record.try_emplace(payload.record, &stored, kAnyDimension).first->second;
    const bool fits =
        payload.is_state && !payload.quantized_along && stored.sizes.size() == 2 &&
        (stored.dtype == at::kFloat || (dtype == at::kChar && at::isFloatingType(stored.dtype))) &&
        std::tie(stored.start, stored.sizes, stored.strides, stored.dtype) ==
            std::tie(first->start, first->sizes, first->strides, first->dtype);
    known = common_dimension(known, fits ? dimension : std::nullopt);
  };
  for (const auto& method : model.methods) {
    for (const auto& [program, limits] : method.variants) {
      const auto dimensions = program.depth_dimensions();
      for (size_t i = 0; i < program.weights().size(); ++i)
        use(model.weights[program.weights()[i]].payload, dimensions[i]);
    }
  }
  std::map<std::string, int64_t> chosen;
  for (const auto& weight : model.weights) {
    const StoredTensor& stored = weight.payload.stored;
    const int64_t dimension = by_record[weight.payload.record].second.value_or(kAnyDimension);
    if (dimension != kAnyDimension && stored.numel() > 0 &&
        stored.sizes[dimension] >= kLeastQuantizedDepth)
      chosen[stored.name] = dimension;
  }
  return chosen;
}

// Writes one file again, a weight at a time.
class QuantizedWriter {
 public:
  QuantizedWriter(at::ScalarType dtype, const std::map<std::string, int64_t>& chosen,
                  QuantizationReport& report)
      : dtype_(dtype), chosen_(chosen), report_(report) {}

  void write(std::span<const NamedProgram> programs, AtomicFile& file) {
    texts_["archive_version"] = kQuantizedVersion;
    for (const NamedProgram& program : programs) describe(program.archive);
    const ZipArchive& zip = programs[0].archive.zip();
    originals_ = read_original_digests(programs[0].archive);
    write_zip(file, [&](const AddRecord& add) {
      for (const std::string& name : zip.names()) {
        // Native code has the old weights in it.
        if (name == ".data/serialization_id" || name.starts_with("data/aotinductor/") ||
            name == kOriginalsRecord)
          continue;
        if (weights_.contains(name)) {
          add_weight(name, add);
        } else {
          const std::string bytes = texts_.contains(name) ? texts_[name] : zip.read(name);
          add(name, std::as_bytes(std::span(bytes)));
        }
      }
      add(kOriginalsRecord, std::as_bytes(std::span<const char>(originals_text())));
    });
    zip.file()->require_unchanged();
  }

 private:
  // The order of the entries is that of the state dict.
  using Entries = nlohmann::ordered_json;

  static void set_shape(Entries& entry, const std::array<int64_t, 2>& sizes, int64_t adjacent) {
    Entries& meta = entry["tensor_meta"];
    meta["storage_offset"]["as_int"] = 0;
    for (int64_t d = 0; d < 2; ++d) {
      meta["sizes"][d]["as_int"] = sizes[d];
      meta["strides"][d]["as_int"] = d == adjacent ? 1 : sizes[adjacent];
    }
  }

  void describe(const Pt2Archive& archive) {
    constexpr int kInt8InArchive = 2;
    constexpr int kBFloat16InArchive = 13;
    const std::string record = archive.config_record("weights");
    Entries all = Entries::parse(archive.zip().read(record));
    for (const Pt2Archive::Payload& payload : archive.payloads()) {
      const StoredTensor& stored = payload.stored;
      if (!payload.is_state || !chosen_.contains(stored.name)) continue;
      if (!stored.blob) fail_on(archive.path(), payload.obstacle().sentence(), '.');
      weights_.emplace(payload.record, stored);
      const std::string name = stored.name.substr(archive.prefix().size());
      const int64_t depth = chosen_.at(stored.name);
      Entries& entry = all["config"][name];
      if (dtype_ == at::kChar) entry["tensor_meta"]["requires_grad"] = false;
      Entries scales = entry;
      entry["quantized_along"] = depth;
      entry["tensor_meta"]["dtype"] = dtype_ == at::kChar ? kInt8InArchive : kBFloat16InArchive;
      set_shape(entry, {stored.sizes[0], stored.sizes[1]}, depth);
      if (dtype_ != at::kChar) continue;
      if (all["config"].contains(name + kScalesSuffix))
        fail_on(archive.path(), "its ", quote(name + kScalesSuffix),
                " has the name that the scales need. Rename that in the model.");
      scales["path_name"] = scales["path_name"].get<std::string>() + kScalesSuffix;
      scales["is_param"] = false;
      set_shape(scales, {stored.sizes[1 - depth], pieces(stored.sizes[depth], kQuantizedBlock)}, 1);
      all["config"][name + kScalesSuffix] = std::move(scales);
    }
    texts_[record] = all.dump();
  }

  void add_weight(const std::string& record, const AddRecord& add) {
    const StoredTensor& stored = weights_.at(record);
    const at::Tensor rows = stored.read().transpose(chosen_.at(stored.name), 1);
    const auto put = [&](const std::string& name, const at::Tensor& values) {
      add(name, bytes_of(values));
      report_.bytes_after += static_cast<int64_t>(values.nbytes());
    };
    ++report_.weights;
    report_.bytes_before += static_cast<int64_t>(rows.nbytes());
    const auto [values, scales] = dtype_ == at::kChar
                                      ? quantize_blocks(rows, stored.name)
                                      : QuantizedBlocks{rows.to(dtype_).contiguous(), {}};
    put(record, values);
    if (scales.defined()) put(record + kScalesSuffix, scales);
    const int64_t depth = chosen_.at(stored.name);
    originals_[digest_of(values.transpose(depth, 1))] = digest_of(rows.transpose(depth, 1));
  }

  std::string originals_text() const {
    return dump_json({{"version", 1}, {"digests", originals_}});
  }

  at::ScalarType dtype_;
  const std::map<std::string, int64_t>& chosen_;
  QuantizationReport& report_;
  std::map<uint64_t, uint64_t> originals_;
  // Both by record.
  std::map<std::string, StoredTensor> weights_;
  std::map<std::string, std::string> texts_;
};

// Without these, the server would not take the new folder as it takes the old one.
void copy_descriptions(const std::filesystem::path& from, const std::filesystem::path& to) {
  for (const char* name : {"config.json", "config.pbtxt", "tokenizer.json", "model.json"}) {
    if (!std::filesystem::exists(from / name)) continue;
    const InputFile original(from / name);
    AtomicFile copy(to / name);
    copy.write(original.read(0, original.size()));
    copy.commit();
  }
}

}  // namespace

QuantizationReport quantize_programs(const std::filesystem::path& from,
                                     const std::filesystem::path& to, at::ScalarType dtype) {
  std::error_code ignored;  // Opening a file gives the reason.
  if (std::filesystem::equivalent(from, to, ignored))
    fail_on(to, "it is the program itself, whose exact weights would be lost. Name another file.");
  const std::vector<NamedProgram> programs = open_programs(from);
  if (programs[0].archive.is_native())
    fail_on(
        from,
        "an AOTInductor package, whose weights are in its code. Use the .pt2 that it came from.");
  const bool is_folder = std::filesystem::is_directory(from, ignored);
  const auto chosen = choose_weights(ExportedModel(programs, is_folder, {}), dtype);
  if (chosen.empty()) {
    fail_on(from, "it has no weight of a linear layer or an embedding that ", dtype_name(dtype),
            " would shrink. If it is quantized already, start from the original.");
  }
  QuantizationReport report;
  write_files_like(programs, is_folder, to, [&](auto some, AtomicFile& file) {
    QuantizedWriter(dtype, chosen, report).write(some, file);
    // Before the programs appear, at which a server would load the folder.
    if (is_folder && &some.back() == &programs.back()) copy_descriptions(from, to);
  });
  return report;
}

std::map<uint64_t, uint64_t> read_original_digests(const Pt2Archive& archive) {
  if (!archive.zip().has(kOriginalsRecord)) return {};
  return archive.expecting_schema([&] {
    const Json record = archive.read_json_record(kOriginalsRecord);
    if (record.at("version") != 1) fail_as_newer(archive.path(), "program");
    return record.at("digests").get<std::map<uint64_t, uint64_t>>();
  });
}

bool read_quantized_weights(Draft& draft) {
  std::unordered_map<std::string, size_t> places;
  for (size_t i = 0; i < draft.payloads.size(); ++i)
    places.emplace(draft.payloads[i].stored.name, i);
  std::vector<StoredWeight> all;
  for (size_t i = 0; i < draft.payloads.size(); ++i) {
    const auto depth = draft.payloads[i].quantized_along;
    if (!depth) continue;
    const StoredTensor& stored = draft.payloads[i].stored;
    const auto scales = places.find(stored.name + kScalesSuffix);
    const bool is_matrix = stored.sizes.size() == 2 && (depth == 0 || depth == 1);
    if (is_matrix && stored.dtype == at::kBFloat16) {
      all.push_back({draft.graph.inputs[i], stored.dtype});
    } else if (is_matrix && stored.dtype == at::kChar && scales != places.end() &&
               draft.payloads[scales->second].stored.sizes ==
                   Dimensions{stored.sizes[1 - *depth],
                              pieces(stored.sizes[*depth], kQuantizedBlock)}) {
      all.push_back(
          {draft.graph.inputs[i], stored.dtype, draft.graph.inputs[scales->second], depth == 0});
      const StoredTensor& factors = draft.payloads[scales->second].stored;
      ValueInfo& info = draft.values[all.back().scales];
      info.dtype = factors.dtype;
      info.sizes.assign(factors.sizes.begin(), factors.sizes.end());
      info.strides = contiguous_strides(info.sizes);
    } else {
      draft.archive.damaged(quote(stored.name) + " is not quantized as it says");
    }
  }
  add_dequantization(draft.graph, draft.values, all);
  return !all.empty();
}

}  // namespace torchrig::detail
