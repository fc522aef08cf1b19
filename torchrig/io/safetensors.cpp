#include "torchrig/io/safetensors.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/json.h"
#include "torchrig/io/safetensors_header.h"

namespace torchrig::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensor files are little-endian");

// What safetensors cannot say goes into this metadata entry, as versioned JSON.
constexpr const char* kExtrasKey = "torchrig";
// Only a file with sparse tensors has version 2, so that earlier releases read the others.
constexpr int kExtrasVersion = 1;
constexpr int kSparseExtrasVersion = 2;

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

StoredTensor read_entry(HeaderEntry& entry, const std::shared_ptr<const Blob>& data) {
  const auto& path = data->file->path();
  if (!entry.shape || !entry.offsets) {
    fail_on(
        path, quote(entry.name), " needs \"", entry.shape ? "data_offsets" : "shape",
        "\" as a list of numbers that are not negative and do not overflow. The file is damaged.");
  }
  StoredTensor tensor{
      .name = std::move(entry.name), .sizes = std::move(*entry.shape), .blob = data};
  const std::string& name = tensor.name;
  const Dimensions& offsets = *entry.offsets;
  const std::string& code = entry.dtype;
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
  tensor.strides = checked_strides(tensor.sizes);
  tensor.validate();
  if (tensor.nbytes() != offsets[1] - offsets[0]) {
    fail_on(path, "the shape of ", quote(name), " needs ", tensor.nbytes(),
            " bytes, but its offsets give ", offsets[1] - offsets[0], ". The file is damaged.");
  }
  return tensor;
}

// Sorts small keys, and then moves each tensor once.
void sort_by_offset(std::vector<StoredTensor>& tensors) {
  std::vector<std::pair<uint64_t, size_t>> order;
  order.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) order.emplace_back(tensor.start, order.size());
  std::ranges::sort(order);
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t at = i; order[at].second != at;) {
      const size_t from = std::exchange(order[at].second, at);
      if (from == i) break;
      std::swap(tensors[at], tensors[from]);
      at = from;
    }
  }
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

void add_tie(Contents& contents, const NameIndex& index, const std::string& name,
             const std::string& source, bool incidental) {
  const auto found = index.find(source);
  if (!found || index.find(name)) return;
  StoredTensor alias = contents.tensors[*found];
  alias.name = name;
  alias.incidental = incidental;
  contents.tensors.push_back(std::move(alias));
}

// Each takes the place of its first part.
void join_sparse(const Json& sparse, const std::filesystem::path& path, Contents& contents) {
  const NameIndex index(contents.tensors);
  std::vector<StoredTensor> joined = contents.tensors;
  for (const auto& [name, entry] : sparse.items()) {
    const auto layout = sparse_layout_named(entry.at("layout").get<std::string>());
    std::vector<size_t> places;
    for (const Json& part : entry.at("parts")) {
      if (const auto found = index.find(part.get<std::string>())) places.push_back(*found);
    }
    if (places.empty() || index.find(name)) continue;
    if (!layout || places.size() != (*layout == at::kSparse ? 2 : 3))
      fail_on(path, "the sparse ", quote(name), " lacks a part. Write the file again.");
    std::vector<StoredTensor> parts;
    for (const size_t place : places) {
      parts.push_back(contents.tensors[place]);
      joined[place].blob = nullptr;
    }
    joined[places[0]] =
        sparse_tensor(name, std::move(parts), entry.at("shape").get<std::vector<int64_t>>(),
                      *layout, entry.at("coalesced").get<bool>());
  }
  std::erase_if(joined, [](const StoredTensor& tensor) { return !tensor.blob; });
  contents.tensors = std::move(joined);
}

// Other tools may have kept the metadata while they changed the tensors.
void apply_extras(const Json& extras, const std::filesystem::path& path, NameIndex& index,
                  Contents& contents) {
  if (extras.at("version") != kExtrasVersion && extras["version"] != kSparseExtrasVersion) {
    fail_as_newer(path, "file");
  }
  for (const Json& name : extras.at("complex")) {
    const auto found = index.find(name.get<std::string>());
    if (!found) continue;
    StoredTensor& tensor = contents.tensors[*found];
    if (tensor.sizes.empty() || tensor.sizes.back() != 2) continue;
    if (tensor.dtype != at::kDouble && tensor.dtype != at::kHalf) continue;
    tensor.dtype = at::toComplexType(tensor.dtype);
    tensor.sizes.pop_back();
    tensor.strides = checked_strides(tensor.sizes);
  }
  if (extras.contains("sparse")) {
    join_sparse(extras["sparse"], path, contents);
    index = NameIndex(contents.tensors);
  }
  for (const auto& [name, source] : extras.at("ties").items())
    add_tie(contents, index, name, source.get<std::string>(), false);
}

Contents read_header(uint64_t length, const std::shared_ptr<const Blob>& data) {
  constexpr size_t kShortestEntry = 50;
  const auto& path = data->file->path();
  Contents contents{.format = "safetensors"};
  std::vector<StoredTensor>& tensors = contents.tensors;
  tensors.reserve(length / kShortestEntry);  // Only the pages that are used take memory.
  contents.metadata = parse_safetensors_header(
      *data->file, length, [&](HeaderEntry& entry) { tensors.push_back(read_entry(entry, data)); });
  sort_by_offset(tensors);
  NameIndex index(tensors);
  if (const std::string* name = index.repeated())
    fail_on(path, "its header lists ", quote(*name), " twice. The file is damaged.");
  check_coverage(tensors, *data);
  if (const auto extras = contents.metadata.extract(kExtrasKey)) {
    apply_extras(parse_json(extras.mapped(), path), path, index, contents);
    return contents;
  }
  // Python's save_model() gives each name that it drops the name that it keeps.
  std::vector<std::string> ties;
  for (const auto& [name, source] : contents.metadata) {
    const size_t before = tensors.size();
    if (name != "format") add_tie(contents, index, name, source, true);
    if (tensors.size() > before) ties.push_back(quote(name) + " is " + quote(source));
  }
  if (!ties.empty()) contents.notes.push_back("by its metadata, " + comma_list(ties, 10));
  return contents;
}

// The tensors with each sparse one in its parts, which `extras` then describes.
NamedTensors in_dense_parts(const NamedTensors& tensors, Json& extras) {
  const std::vector<size_t> first = first_of_same(tensors.values());
  NamedTensors dense("Tensor");
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i].pair();
    if (first[i] != i) {
      extras["ties"][name] = tensors[first[i]].key();
    } else if (!has_sparse_layout(tensor)) {
      dense.insert(name, tensor);
    } else {
      Json names = Json::array();
      for (const at::Tensor& part : sparse_parts(tensor)) {
        const std::string own = concat(name, ".sparse_part", names.size());
        if (tensors.contains(own))
          fail("The sparse ", quote(name), " needs the name ", quote(own), ". Rename that.");
        dense.insert(own, part);
        names.push_back(own);
      }
      extras["version"] = kSparseExtrasVersion;
      extras["sparse"][name] = {{"parts", names},
                                {"layout", sparse_layout_name(tensor.layout())},
                                {"shape", tensor.sizes().vec()},
                                {"coalesced", tensor.is_sparse() && tensor.is_coalesced()}};
    }
  }
  return dense;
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
  file->require(8, length);
  try {
    return read_header(length,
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

void write_safetensors(const NamedTensors& given, Metadata metadata, AtomicFile& file,
                       const ValuesOf& values_of) {
  Json extras = {{"version", kExtrasVersion}, {"ties", Json::object()}, {"complex", Json::array()}};
  const NamedTensors tensors = in_dense_parts(given, extras);
  std::vector<TensorInfo> stored;
  for (const auto& item : tensors) {
    const auto& [name, tensor] = item.pair();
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
  for (const TensorInfo& info : stored)
    file.write(bytes_of(plain_cpu(values_of(tensors[info.name]))));
}

std::optional<at::ScalarType> dtype_from_name(std::string_view name) {
  for (const DtypeCode& known : kDtypeCodes) {
    if (dtype_name(known.dtype) == name) return known.dtype;
  }
  return std::nullopt;
}

}  // namespace torchrig::detail
