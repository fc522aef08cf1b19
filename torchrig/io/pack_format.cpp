#include "torchrig/io/pack_format.h"

#include <iomanip>
#include <unordered_map>

#include "torchrig/core/tensors.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/json.h"
#include "torchrig/io/safetensors.h"

namespace torchrig::detail {
namespace {

constexpr const char* kPackKey = "torchrig.pack";
constexpr const char* kPackChecksumKey = "torchrig.pack.checksum";
constexpr int kPackVersion = 1;
// Groups start where any disk allows a direct read.
constexpr int64_t kGroupAlignment = 4096;

std::string group_name(size_t index) {
  return concat("group.", std::setw(5), std::setfill('0'), index);
}

std::string text_checksum(const std::string& text) {
  return checksum(std::as_bytes(std::span(text)));
}

Contents read_pack(const Contents& file, const Json& pack, const std::filesystem::path& path) {
  Contents contents{.format = "pack"};
  std::unordered_map<std::string, size_t> index;
  const auto add = [&](StoredTensor tensor) {
    if (!index.emplace(tensor.name, contents.tensors.size()).second) {
      fail_on(path, "the pack lists ", quote(tensor.name), " twice. The file is damaged.");
    }
    contents.tensors.push_back(std::move(tensor));
  };
  std::unordered_map<std::string, const StoredTensor*> groups;
  for (const StoredTensor& group : file.tensors) groups.emplace(group.name, &group);
  for (const Json& entry : pack.at("tensors")) {
    const StoredTensor& group = *groups.at(entry.at("group").get<std::string>());
    const auto dtype = dtype_from_name(entry.at("dtype").get<std::string>());
    if (!dtype) fail_on(path, "the pack has a tensor of an unknown dtype. Upgrade torchrig.");
    const std::vector<int64_t> shape = entry.at("shape");
    StoredTensor tensor{
        .name = entry.at("name"),
        .dtype = *dtype,
        .has_checksum = true,
        .sizes = {shape.begin(), shape.end()},
        .blob = group.blob,
        .start = group.start + entry.at("offset").get<uint64_t>(),
        .checksum = std::strtoull(entry.at("xxh3").get<std::string>().c_str(), nullptr, 16)};
    tensor.strides = checked_strides(tensor.sizes);
    tensor.validate();
    add(std::move(tensor));
  }
  for (const auto& [name, source] : pack.at("ties").items()) {
    StoredTensor alias = contents.tensors[index.at(source.get<std::string>())];
    alias.name = name;
    add(std::move(alias));
  }
  return contents;
}

}  // namespace

void write_pack(const std::vector<std::vector<TensorInfo>>& groups,
                const std::function<at::Tensor(const std::string& name)>& fetch,
                const std::filesystem::path& path) {
  AtomicFile file(path);
  Json pack = {{"version", kPackVersion}, {"tensors", Json::array()}, {"ties", Json::object()}};
  std::vector<TensorInfo> blocks;
  for (const auto& group : groups) {
    const std::string name = group_name(blocks.size());
    int64_t offset = 0;
    for (const TensorInfo& tensor : group) {
      if (tensor.layout != at::kStrided)
        fail(quote(tensor.name), " is sparse, and a pack holds only dense tensors. Make it dense.");
      if (!tensor.tied_to.empty()) {
        pack["ties"][tensor.name] = tensor.tied_to;
        continue;
      }
      pack["tensors"].push_back({{"name", tensor.name},
                                 {"dtype", dtype_name(tensor.dtype)},
                                 {"shape", tensor.shape},
                                 {"group", name},
                                 {"offset", offset},
                                 {"xxh3", checksum(bytes_of(plain_cpu(fetch(tensor.name))))}});
      offset += round_up(tensor.bytes(), kBlockBytes);
    }
    blocks.push_back(
        {.name = name, .dtype = at::kByte, .shape = {round_up(offset, kGroupAlignment)}});
  }
  const std::string text = dump_json(pack);
  file.write(safetensors_header(blocks, {{kPackKey, text}, {kPackChecksumKey, text_checksum(text)}},
                                kGroupAlignment));
  const auto pad_to = [&](uint64_t step) {
    file.write(std::string(round_up(file.size(), step) - file.size(), '\0'));
  };
  for (const auto& group : groups) {
    for (const TensorInfo& tensor : group) {
      if (tensor.tied_to.empty()) file.write(bytes_of(plain_cpu(fetch(tensor.name))));
      pad_to(kBlockBytes);
    }
    pad_to(kGroupAlignment);
  }
  file.commit();
}

Contents unpack(Contents file, const std::filesystem::path& path) {
  const auto text = file.metadata.find(kPackKey);
  if (text == file.metadata.end()) return file;
  try {
    const Json pack = parse_json(text->second, path);
    if (pack.at("version") != kPackVersion) {
      fail_as_newer(path, "pack");
    }
    if (file.metadata[kPackChecksumKey] != text_checksum(text->second)) {
      fail_on(path, "the pack's list of tensors fails its checksum. Write the pack again.");
    }
    return read_pack(file, pack, path);
  } catch (const Json::exception& error) {
    fail_on(path, "the pack's list of tensors is damaged: ", escape(error.what()), '.');
  } catch (const std::out_of_range&) {
    fail_on(path, "the pack lists a group or a tensor that it lacks. Write the pack again.");
  }
}

}  // namespace torchrig::detail
