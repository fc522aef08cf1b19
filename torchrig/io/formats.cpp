#include "torchrig/io/formats.h"

#include <fnmatch.h>

#include "torchrig/io/distributed_checkpoint.h"
#include "torchrig/io/json.h"
#include "torchrig/io/pack_format.h"
#include "torchrig/io/pt2_programs.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/shards.h"
#include "torchrig/io/share_list.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

using Patterns = std::vector<const char*>;

bool matches_any(const std::string& name, const Patterns& patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; });
}

struct ForeignFormat {
  size_t offset;
  std::string_view mark;
  std::string_view message;
};

// A zip file has the name of its first record at byte 30.
constexpr auto kForeignFormats = std::to_array<ForeignFormat>({
    {0, "\x1f\x8b", "a gzip file. Unpack it first"},
    {0,
     "\xfd"
     "7zXZ",
     "an xz file. Unpack it first"},
    {0, "BZh", "a bzip2 file. Unpack it first"},
    {0, "\x28\xb5\x2f\xfd", "a zstd file. Unpack it first"},
    {0, "7z\xbc\xaf", "a 7z archive. Unpack it first"},
    {257, "ustar",
     "a tar archive. Unpack it first; if PyTorch 0.1 wrote it, save it again in Python"},
    {0, "GGUF", "a GGUF file. Get the model's safetensors instead"},
    {0, "\x89HDF", "an HDF5 file, as from Keras. Get the model's safetensors instead"},
    {4, "TFL3", "a TensorFlow Lite model. Get the model's safetensors instead"},
    {0, "\x93NUMPY", "a NumPy file. In Python, save its array with torch.save"},
    {30, "metadata.json", "a Keras model. Get the model's safetensors instead"},
});

// Empty unless it is a format that we know and do not read.
std::string_view foreign_format(std::string_view head) {
  for (const auto& [offset, mark, message] : kForeignFormats) {
    if (head.size() > offset && head.substr(offset).starts_with(mark)) return message;
  }
  if (head.size() < 32) return {};
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(head[i]); };
  if (head.starts_with("PK\3\4") && head.substr(30, byte(26)).ends_with(".npy"))
    return "a NumPy archive. In Python, save its arrays with torch.save";
  // Protobuf's field 1, a small number, and then a field of text.
  if (byte(0) == 8 && byte(1) < 32 && byte(2) % 8 == 2)
    return "an ONNX model. Get the model's safetensors instead";
  // A short map, and its first key.
  if (byte(0) > 0x80 && byte(0) < 0x90 && byte(1) > 0xa0 && byte(1) < 0xc0)
    return "a msgpack file, as from Flax. Get the model's safetensors instead";
  return {};
}

// The folder itself, if it has the programs of one model.
fs::path weights_in(const fs::path& folder) {
  // What transformers' Trainer puts beside the weights.
  const Patterns trainer_files{"training_args.bin", "optimizer.pt", "optimizer.bin",
                               "scheduler.pt",      "scaler.pt",    "rng_state*.pth"};
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "model.shares.json",
                           "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (fs::exists(fs::symlink_status(folder / name, error))) return folder / name;
  }
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with('.') && !matches_any(name, trainer_files)) names.push_back(name);
  }
  if (error) fail_on(folder, "cannot list the folder: ", SystemCause{error}, '.');
  std::ranges::sort(names);
  for (const Patterns& patterns :
       {Patterns{"*.index.json"}, Patterns{"*.index.*.json"}, Patterns{"*.safetensors"},
        Patterns{"*.pt", "*.pth", "*.pth.tar", "*.bin", "*.ckpt"}, Patterns{"*.pt2"}}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const std::string& name) { return matches_any(name, patterns); });
    if (found.size() == 1) {
      // As above, a whole file comes before its index, and before a variant's.
      const std::string whole = found[0].substr(0, found[0].rfind(".index."));
      return folder / (std::ranges::binary_search(names, whole) ? whole : found[0]);
    }
    if (found.size() > 1 && found[0].ends_with(".pt2")) return folder;
    if (found.size() > 1) {
      fail_on(folder, "the folder has several files of weights: ", escape(comma_list(found, 10)),
              ". Name one of them.");
    }
  }
  fail_on(folder, "the folder has no file of weights, such as model.safetensors.");
}

Contents read_one(const fs::path& path, bool may_be_index) {
  const auto file = std::make_shared<const InputFile>(path);
  const Format format = sniff(*file);
  if (format == Format::Safetensors) return unpack(read_safetensors(file), path);
  if (format == Format::Json) {
    if (!may_be_index) fail_on(path, "an index names this as a shard, but it is JSON.");
    const Json json = read_edited_json(*file);
    const auto read_shard = [](const fs::path& shard) { return read_one(shard, false); };
    if (!is_share_list(json)) return read_shards(*file, json, read_shard);
    return read_shares(file, json, [&](const fs::path& set) {
      const fs::path index = set.string() + ".index.json";
      std::error_code ignored;  // Opening the path gives the reason.
      if (!fs::exists(index, ignored)) return read_shard(set);
      const InputFile pieces(index);
      return read_shards(pieces, read_json(pieces), read_shard);
    });
  }
  if (format != Format::Zip) {
    TorchArchive archive(file, false);
    return list_tensors(archive);
  }
  const ZipArchive zip(file);
  if (Pt2Archive::is_in(zip)) return contents_of(open_programs(zip));
  TorchArchive archive(zip);
  return list_tensors(archive);
}

// A save replaces the index before it touches a shard. So shards are of one version if their index
// is the same file after they were opened.
Contents read_one_version(const fs::path& path) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    const InputFile first(path);
    const auto was_replaced = [&] { return !FileStamp::of(path).is_same_file(first.stamp()); };
    try {
      Contents contents = read_one(path, true);
      if (path.extension() != ".json" || !was_replaced()) return contents;
    } catch (const Error&) {
      if (!was_replaced()) throw;
    }
  }
  fail_on(path, "it is being replaced again and again. Try again when that has ended.");
}

Contents read_file(const fs::path& path) {
  Contents contents = read_one_version(path);
  if (const auto shard = parse_shard_name(path.filename()); shard && shard->count > 1) {
    contents.notes.push_back(concat("this is one shard of ", shard->count,
                                    "; their folder or their index opens them all"));
  }
  return contents;
}

}  // namespace

Format sniff(const InputFile& file) {
  const std::string head = file.read(0, std::min<uint64_t>(file.size(), 512));
  const auto& path = file.path();
  if (head.empty()) fail_on(path, "the file is empty. If it is a download or a copy, repeat that.");
  // A header's length can look like the start of any other format, so this test comes first.
  const bool opens_header = head.size() > 8 && head[8] == '{';
  if (opens_header && head.substr(4, 4) == std::string(4, '\0')) return Format::Safetensors;
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) return Format::Pickle;
  if (head.starts_with("L119547037146038801333356L")) return Format::Pickle;  // Protocols 0 and 1.
  if (const std::string_view foreign = foreign_format(head); !foreign.empty())
    fail_on(path, foreign, '.');
  if (head.starts_with("PK\3\4")) return Format::Zip;

  std::string text = decode_text(head);
  text.erase(0, text.find_first_not_of(" \t\r\n"));
  if (text.starts_with('{')) return Format::Json;
  const auto is_text = [](char c) {
    return std::isprint(static_cast<unsigned char>(c)) != 0 || c == '\n' || c == '\r';
  };
  if (opens_header && !std::ranges::all_of(head.substr(0, 8), is_text)) return Format::Safetensors;
  if (text.starts_with("version https://git-lfs")) {
    fail_on(path, "a Git LFS pointer, not the weights. Run `git lfs pull` to get them.");
  }
  if (text.starts_with('<')) {
    fail_on(path,
            "an HTML or XML page, not weights: the download failed. Check its address and your "
            "access.");
  }
  fail_on(path, "neither safetensors nor a PyTorch file; it is truncated, damaged or of another ",
          "format. It has ", file.size(), " bytes and starts with ", quote(head.substr(0, 24)),
          '.');
}

Contents read_contents(const fs::path& path) {
  std::error_code ignored;  // Opening the path gives the reason.
  if (fs::is_directory(path, ignored)) {
    if (fs::exists(path / kDistributedMetadata, ignored)) return read_distributed_checkpoint(path);
    const fs::path weights = weights_in(path);
    return weights == path ? contents_of(open_programs(path)) : read_file(weights);
  }
  if (path.filename() == kDistributedMetadata)
    return read_distributed_checkpoint(path.parent_path());
  if (path.extension() == ".distcp")
    fail_on(path, "one rank's shard of a torch.distributed.checkpoint. Give its folder.");
  // What save() was given for a name may have become shards.
  const fs::path index = path.string() + ".index.json";
  return read_file(!fs::exists(path, ignored) && fs::exists(index, ignored) ? index : path);
}

}  // namespace torchrig::detail
