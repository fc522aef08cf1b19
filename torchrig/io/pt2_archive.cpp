#include "torchrig/io/pt2_archive.h"

#include <set>

namespace torchrig::detail {
namespace {

constexpr int64_t kSchemaMajor = 8;
constexpr uint64_t kMaxProgramBytes = 250'000'000;
constexpr int64_t kStridedInArchive = 7;

// The part of each name that follows `prefix`, up to `end`.
std::set<std::string> names_between(const std::vector<std::string>& records,
                                    std::string_view prefix, std::string_view end) {
  std::set<std::string> names;
  for (const std::string& record : records) {
    if (!record.starts_with(prefix)) continue;
    if (const size_t at = record.find(end, prefix.size()); at != std::string::npos)
      names.insert(record.substr(prefix.size(), at - prefix.size()));
  }
  return names;
}

Dimensions fixed_sizes(const Json& list) {
  Dimensions sizes;
  for (const Json& size : list) sizes.push_back(size.at("as_int").get<int64_t>());
  return sizes;
}

[[noreturn]] void reject_old_archive(const std::filesystem::path& path) {
  fail_on(path,
          "a program from an early torch.export. Export it again with PyTorch 2.11 or later.");
}

}  // namespace

Unreadable Pt2Archive::Payload::obstacle() const {
  return {stored.name,
          is_pickled ? "a tensor subclass or an object, which only Python can unpickle. Export a "
                       "model with plain tensors"
          : !is_state
              ? "without values, since it was exported from a fake or meta tensor. Export with the "
                "buffers that are not persistent, and the constants, on the CPU"
              : "without values, since it was exported from a fake or meta tensor. Take the "
                "weights from another file"};
}

bool Pt2Archive::is_in(const ZipArchive& zip) {
  return zip.has("archive_format") || zip.has("serialized_exported_program.json");
}

std::vector<std::string> Pt2Archive::programs_in(const ZipArchive& zip) {
  const std::filesystem::path& path = zip.file()->path();
  if (!zip.has("archive_format")) reject_old_archive(path);
  if (zip.has("byteorder") && zip.read("byteorder") == "big")
    fail_on(path, "it was written on a big-endian machine. Export it on a little-endian one.");
  if (const std::string version = zip.read("archive_version");
      version != "0" && version != kQuantizedVersion) {
    if (version.starts_with("torchrig-")) fail_as_newer(path, "program");
    fail_on(path, "a .pt2 archive of version ", quote(version),
            ", but this torchrig reads version 0. Update torchrig.");
  }
  const std::vector<std::string> records = zip.names();
  std::set<std::string> all = names_between(records, "models/", ".json");
  all.merge(names_between(records, "data/aotinductor/", "/"));
  if (all.empty())
    fail_on(path, "the exported program is damaged: it has no program. Export it again.");
  return {all.begin(), all.end()};
}

Pt2Archive::Pt2Archive(ZipArchive zip, std::string program)
    : zip_(std::move(zip)), name_(std::move(program)) {
  const std::vector<std::string> all = programs_in(zip_);
  if (name_.empty() && all.size() == 1) name_ = all[0];
  if (!std::ranges::binary_search(all, name_)) {
    fail_on(path(), "its programs are ", escape(comma_list(all, 20)),
            ". Choose one with ExportedOptions::program.");
  }
  is_native_ = !zip_.has("models/" + name_ + ".json");
}

void Pt2Archive::damaged(const std::string& how) const {
  fail_on(path(), "the exported program is damaged: ", how, ". Export it again.");
}

Json Pt2Archive::read_json_record(const std::string& record) const {
  if (zip_.record(record).size > kMaxProgramBytes)
    fail_on(path(), "its record ", quote(record), " is past the limit of 250 MB.");
  return parse_json(zip_.read(record), path());
}

Json Pt2Archive::read_program(const std::string& record) const {
  Json program = read_json_record(record.empty() ? "models/" + name_ + ".json" : record);
  const auto major =
      expecting_schema([&] { return program.at("schema_version").at("major").get<int64_t>(); });
  if (major < kSchemaMajor) reject_old_archive(path());
  if (major > kSchemaMajor) {
    fail_on(path(), "its program has schema ", major, ", but this torchrig reads schema ",
            kSchemaMajor, ". Update torchrig, or export with PyTorch 2.11 to 2.14.");
  }
  return program;
}

at::ScalarType Pt2Archive::dtype(const Json& number) const {
  static const std::map<int64_t, at::ScalarType> dtypes{{1, at::kByte},
                                                        {2, at::kChar},
                                                        {3, at::kShort},
                                                        {4, at::kInt},
                                                        {5, at::kLong},
                                                        {6, at::kHalf},
                                                        {7, at::kFloat},
                                                        {8, at::kDouble},
                                                        {9, at::kComplexHalf},
                                                        {10, at::kComplexFloat},
                                                        {11, at::kComplexDouble},
                                                        {12, at::kBool},
                                                        {13, at::kBFloat16},
                                                        {28, at::kUInt16},
                                                        {29, at::kFloat8_e4m3fn},
                                                        {30, at::kFloat8_e5m2},
                                                        {31, at::kFloat8_e4m3fnuz},
                                                        {32, at::kFloat8_e5m2fnuz},
                                                        {33, at::kFloat8_e8m0fnu},
                                                        {34, at::kUInt32},
                                                        {35, at::kUInt64}};
  const auto found = dtypes.find(number.get<int64_t>());
  if (found == dtypes.end())
    fail_on(path(), "it has a dtype numbered ", number.get<int64_t>(),
            ", which is unknown. Update torchrig.");
  return found->second;
}

std::string Pt2Archive::config_record(const std::string& kind) const {
  return concat("data/", kind, '/', name_, '_', kind, "_config.json");
}

void Pt2Archive::add_payloads(const std::string& kind, std::vector<Payload>& all) const {
  const std::string folder = "data/" + kind + '/';
  if (zip_.has(folder + name_ + ".pt")) reject_old_archive(path());
  const std::string record = config_record(kind);
  const Json config = read_json_record(record).at("config");
  // In the file's order, which is the state dict's but for ties, and which a Json does not keep.
  std::vector<std::string> names;
  const Json outline =
      Json::parse(zip_.read(record), [&](int depth, auto event, const Json& parsed) {
        if (depth == 2 && event == Json::parse_event_t::key) names.push_back(parsed);
        return depth < 2;
      });
  std::map<std::string, std::shared_ptr<const Blob>> blobs;
  for (const std::string& name : names) {
    const Json& entry = config.at(name);
    // Field by field: if one of them threw, g++ 15 would destroy a nested initialiser twice.
    Payload& payload = all.emplace_back();
    payload.stored.name = prefix_ + name;
    payload.record = folder + entry.at("path_name").get<std::string>();
    payload.is_state = kind == "weights";
    payload.is_parameter = entry.at("is_param");
    payload.is_pickled = entry.at("use_pickle");
    if (payload.is_pickled) continue;
    const Json& meta = entry.at("tensor_meta");
    if (meta.at("layout") != kStridedInArchive) damaged(quote(name) + " is not dense");
    auto& blob = blobs[payload.record];
    if (!blob) blob = std::make_shared<Blob>(zip_.record(payload.record));
    StoredTensor& stored = payload.stored;
    payload.requires_grad = meta.at("requires_grad");
    stored.dtype = dtype(meta.at("dtype"));
    stored.sizes = fixed_sizes(meta.at("sizes"));
    stored.strides = fixed_sizes(meta.at("strides"));
    if (entry.contains("quantized_along")) payload.quantized_along = entry.at("quantized_along");
    if (__builtin_mul_overflow(meta.at("storage_offset").at("as_int").get<int64_t>(),
                               at::elementSize(stored.dtype), &stored.start))
      damaged(quote(name) + " is out of range");
    // An empty record stands for no values, and the shape must be sane even so.
    stored.blob = blob->size > 0 ? blob : std::make_shared<Blob>(Blob{zip_.file(), 0, INT64_MAX});
    stored.validate();
    stored.blob = blob->size > 0 || stored.numel() == 0 ? blob : nullptr;
    // All that have no values share a record, tied or not.
    if (!stored.blob) payload.record = "none for " + name;
  }
}

std::vector<Pt2Archive::Payload> Pt2Archive::payloads() const {
  std::vector<Payload> all;
  expecting_schema([&] {
    add_payloads("weights", all);
    add_payloads("constants", all);
  });
  return all;
}

}  // namespace torchrig::detail
