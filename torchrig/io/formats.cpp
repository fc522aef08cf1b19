#include "torchrig/io/formats.h"

#include "torchrig/io/pack_format.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/shards.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

fs::path weights_in(const fs::path& folder) {
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (fs::exists(fs::symlink_status(folder / name, error))) return folder / name;
  }
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with('.')) names.push_back(name);
  }
  if (error) fail_on(folder, "cannot list the folder: ", error.message(), '.');
  std::ranges::sort(names);
  for (const auto& endings : std::vector<std::vector<std::string>>{
           {".index.json"}, {".safetensors"}, {".pt", ".pth", ".bin", ".ckpt"}}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return std::ranges::any_of(endings, [&](const auto& end) { return name.ends_with(end); });
    });
    if (found.size() == 1) return folder / found[0];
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
    return read_shards(*file, [](const fs::path& shard) { return read_one(shard, false); });
  }
  TorchArchive archive(file, format == Format::Zip);
  return list_tensors(archive);
}

}  // namespace

Format sniff(const InputFile& file) {
  const std::string head = file.read(0, std::min<uint64_t>(file.size(), 512));
  const auto& path = file.path();
  if (head.empty()) fail_on(path, "the file is empty. If it is a download or a copy, repeat that.");
  // A header's length can look like the start of any other format, so this test comes first.
  const bool opens_header = head.size() > 8 && head[8] == '{';
  if (opens_header && head.substr(4, 4) == std::string(4, '\0')) return Format::Safetensors;
  if (head.starts_with("PK\3\4")) return Format::Zip;
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) return Format::Pickle;

  std::string text = head;
  std::erase(text, '\0');  // UTF-16
  for (const std::string_view mark : {"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"}) {
    if (head.starts_with(mark)) text.erase(0, mark.size());
  }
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
  if (head.starts_with("\x1f\x8b")) fail_on(path, "a gzip file. Unpack it first.");
  if (head.starts_with("GGUF")) fail_on(path, "a GGUF file. Get the model's safetensors instead.");
  fail_on(path, "neither safetensors nor a PyTorch file; it is truncated, damaged or of another ",
          "format. It has ", file.size(), " bytes and starts with ", quote(head.substr(0, 24)),
          '.');
}

Contents read_contents(const fs::path& path) {
  std::error_code ignored;  // Opening the path gives the reason.
  return read_one(fs::is_directory(path, ignored) ? weights_in(path) : path, true);
}

}  // namespace torchrig::detail
