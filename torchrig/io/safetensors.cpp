#include "torchrig/io/safetensors.h"

#include <bit>
#include <cstring>
#include <numeric>
#include <unordered_map>

#include "torchrig/core/tensors.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensor files are little-endian");

// What safetensors cannot say goes into this metadata entry, as versioned JSON.
constexpr const char* kExtrasKey = "torchrig";
constexpr int kExtrasVersion = 1;

struct DtypeCode {
  std::string_view code;
  at::ScalarType dtype;
};

// The format has no code for the last two, so they are stored as pairs of reals.
constexpr auto kDtypeCodes = std::to_array<DtypeCode>({
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F64", at::kDouble},
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"C64", at::kComplexFloat},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F4", at::kFloat4_e2m1fn_x2},
    {"F64", at::kComplexDouble},
    {"F16", at::kComplexHalf},
});

bool is_stored_as_pairs(at::ScalarType dtype) {
  return dtype == at::kComplexDouble || dtype == at::kComplexHalf;
}

std::vector<int64_t> natural_numbers(const Json& entry, const char* key, const StoredTensor& of) {
  const auto is_natural = [](const Json& v) {
    return v.is_number_unsigned() && v.get<uint64_t>() <= INT64_MAX;
  };
  if (!entry.contains(key) || !entry[key].is_array() ||
      !std::all_of(entry[key].begin(), entry[key].end(), is_natural)) {
    fail_on(
        of.blob->file->path(), quote(of.name), " needs \"", key,
        "\" as a list of numbers that are not negative and do not overflow. The file is damaged.");
  }
  return entry[key].get<std::vector<int64_t>>();
}

StoredTensor read_entry(const std::string& name, const Json& entry,
                        const std::shared_ptr<const Blob>& data) {
  const auto& path = data->file->path();
  StoredTensor tensor{.name = name, .blob = data};
  tensor.sizes = natural_numbers(entry, "shape", tensor);
  const auto offsets = natural_numbers(entry, "data_offsets", tensor);
  const auto code = entry.value<std::string>("dtype", "");
  const auto* known = std::ranges::find(kDtypeCodes, code, &DtypeCode::code);
  if (known == kDtypeCodes.end()) {
    fail_on(path, quote(name), " has the dtype ", quote(code), ", which LibTorch lacks.");
  }
  tensor.dtype = known->dtype;
  // The file counts 4-bit values, LibTorch pairs of them.
  if (tensor.dtype == at::kFloat4_e2m1fn_x2 && !tensor.sizes.empty()) {
    if (tensor.sizes.back() % 2 != 0)
      fail_on(path, quote(name), " has an odd row of 4-bit values.");
    tensor.sizes.back() /= 2;
  }
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail_on(path, quote(name), " has offsets that are not a range. The file is damaged.");
  }
  if (std::cmp_greater(offsets[1], data->size)) {
    fail_on(path, "the offsets of ", quote(name), " are out of range: it ends at byte ",
            data->offset + offsets[1], ", but the file has ", data->file->size(),
            ". The file is truncated or damaged; if it is a download, repeat that.");
  }
  tensor.start = offsets[0];
  tensor.strides = contiguous_strides(tensor.sizes);
  tensor.validate();
  if (tensor.nbytes() != offsets[1] - offsets[0]) {
    fail_on(path, "the shape of ", quote(name), " needs ", tensor.nbytes(),
            " bytes, but its offsets give ", offsets[1] - offsets[0], ". The file is damaged.");
  }
  return tensor;
}

void check_coverage(const std::vector<StoredTensor>& by_offset, const Blob& data) {
  uint64_t end = 0;
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : by_offset) {
    if (tensor.numel() == 0) continue;
    if (previous != nullptr && tensor.start < end) {
      fail_on(data.file->path(), quote(tensor.name), " and ", quote(previous->name),
              " overlap. The file is damaged.");
    }
    if (tensor.start > end) break;
    end += tensor.nbytes();
    previous = &tensor;
  }
  if (end != data.size) {
    fail_on(data.file->path(), "the data at byte ", data.offset + end,
            " belongs to no tensor. The file is damaged.");
  }
}

void apply_extras(const Json& extras, const std::filesystem::path& path, Contents& contents) {
  if (extras.at("version") != kExtrasVersion) {
    fail_on(path, "a newer torchrig wrote this file. Upgrade torchrig to read it.");
  }
  std::unordered_map<std::string, size_t> index;
  for (const StoredTensor& tensor : contents.tensors) index.emplace(tensor.name, index.size());
  // Other tools may have kept the metadata while they changed the tensors.
  for (const Json& name : extras.at("complex")) {
    const auto found = index.find(name.get<std::string>());
    if (found == index.end()) continue;
    StoredTensor& tensor = contents.tensors[found->second];
    if (tensor.sizes.empty() || tensor.sizes.back() != 2) continue;
    if (tensor.dtype != at::kDouble && tensor.dtype != at::kHalf) continue;
    tensor.dtype = at::toComplexType(tensor.dtype);
    tensor.sizes.pop_back();
    tensor.strides = contiguous_strides(tensor.sizes);
  }
  for (const auto& [name, source] : extras.at("ties").items()) {
    const auto found = index.find(source.get<std::string>());
    if (found == index.end() || index.contains(name)) continue;
    StoredTensor alias = contents.tensors[found->second];
    alias.name = name;
    contents.tensors.push_back(std::move(alias));
  }
}

Contents read_header(const Json& header, const std::shared_ptr<const Blob>& data) {
  Contents contents{.format = "safetensors"};
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      contents.tensors.push_back(read_entry(name, entry, data));
    } else if (!entry.is_null()) {
      contents.metadata = entry.get<Metadata>();
    }
  }
  std::ranges::stable_sort(contents.tensors, {}, &StoredTensor::start);
  check_coverage(contents.tensors, *data);
  if (const auto extras = contents.metadata.extract(kExtrasKey)) {
    apply_extras(parse_json(extras.mapped(), data->file->path()), data->file->path(), contents);
  }
  return contents;
}

Json header_entry(const TensorInfo& tensor, int64_t offset) {
  const auto* known = std::ranges::find(kDtypeCodes, tensor.dtype, &DtypeCode::dtype);
  if (known == kDtypeCodes.end()) {
    fail(quote(tensor.name), " is ", tensor.dtype, ", which safetensors cannot hold. Convert it.");
  }
  if (tensor.name == "__metadata__") fail("safetensors reserves the name __metadata__. Rename it.");
  std::vector<int64_t> shape = tensor.shape;
  if (is_stored_as_pairs(tensor.dtype)) shape.push_back(2);
  if (tensor.dtype == at::kFloat4_e2m1fn_x2 && !shape.empty()) shape.back() *= 2;
  return {{"dtype", known->code},
          {"shape", shape},
          {"data_offsets", {offset, offset + tensor.bytes()}}};
}

}  // namespace

Contents read_safetensors(const std::shared_ptr<const InputFile>& file) {
  uint64_t length = 0;
  file->read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    fail_on(file->path(), "its header claims ", length,
            " bytes, past the limit of 100 MB. The file is probably damaged.");
  }
  const Json header = parse_json(file->read(8, length), file->path());
  try {
    return read_header(header,
                       std::make_shared<Blob>(Blob{file, 8 + length, file->size() - 8 - length}));
  } catch (const Json::exception& error) {
    fail_on(file->path(), "its header is damaged: ", escape(error.what()), '.');
  }
}

std::string safetensors_header(const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                               size_t alignment) {
  Json header = {{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    header[tensor.name] = header_entry(tensor, offset);
    offset += tensor.bytes();
  }
  std::string text = std::string(8, '\0') + dump_json(header);
  text.resize(round_up(text.size(), alignment), ' ');
  const uint64_t length = text.size() - 8;
  if (length > kMaxHeaderBytes)
    fail("The header would pass the limit of 100 MB. Use several files.");
  std::memcpy(text.data(), &length, 8);
  return text;
}

void write_safetensors(const NamedTensors& tensors, Metadata metadata, AtomicFile& file) {
  const std::vector<size_t> first = first_of_same(tensors.values());
  Json extras = {{"version", kExtrasVersion}, {"ties", Json::object()}, {"complex", Json::array()}};
  std::vector<TensorInfo> stored;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i].pair();
    if (first[i] != i) {
      extras["ties"][name] = tensors[first[i]].key();
      continue;
    }
    if (is_stored_as_pairs(tensor.scalar_type())) extras["complex"].push_back(name);
    stored.push_back({.name = name, .dtype = tensor.scalar_type(), .shape = tensor.sizes().vec()});
  }
  // With wide elements first, every tensor is aligned.
  std::ranges::stable_sort(stored, std::greater(),
                           [](const TensorInfo& t) { return at::elementSize(t.dtype); });
  if (!metadata.emplace(kExtrasKey, dump_json(extras)).second) {
    fail_on(file.path(), "the metadata key \"torchrig\" is reserved. Choose another.");
  }
  metadata.emplace("format", "pt");  // transformers looks for this.
  file.write(safetensors_header(stored, metadata));
  for (const TensorInfo& info : stored) file.write(bytes_of(plain_cpu(tensors[info.name])));
}

std::optional<at::ScalarType> dtype_from_name(std::string_view name) {
  for (const DtypeCode& known : kDtypeCodes) {
    if (dtype_name(known.dtype) == name) return known.dtype;
  }
  return std::nullopt;
}

}  // namespace torchrig::detail
