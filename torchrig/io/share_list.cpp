#include "torchrig/io/share_list.h"

#include <deque>
#include <mutex>

#include <ATen/ATen.h>

#include "torchrig/io/shards.h"

namespace torchrig::detail {
namespace {

constexpr const char* kShareListFormat = "torchrig.shares";
constexpr int kShareListVersion = 1;

// A job may have had more ranks than a process may have open files. Later ones are opened for each
// read, one at a time.
constexpr size_t kMostOpenShareFiles = 16;

void read_closed(const Blob& blob, uint64_t from, std::span<std::byte> out) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  blob.file->wake();
  const AtExit close([&] { blob.file->rest(); });
  blob.file->require_unchanged();
  blob.read(from, out);
}

void read_across(const std::vector<StoredTensor>& shares, uint64_t from, std::span<std::byte> out) {
  for (size_t file = 0; file < shares.size() && !out.empty(); ++file) {
    const StoredTensor& share = shares[file];
    const uint64_t skipped = std::min<uint64_t>(from, share.nbytes());
    const uint64_t count = std::min<uint64_t>(out.size(), share.nbytes() - skipped);
    from -= skipped;
    if (count == 0) continue;
    if (file < kMostOpenShareFiles) {
      share.blob->read(share.start + skipped, out.first(count));
    } else {
      read_closed(*share.blob, share.start + skipped, out.first(count));
    }
    out = out.subspan(count);
  }
}

// The files that one list names.
class ShareFiles {
 public:
  explicit ShareFiles(std::shared_ptr<const InputFile> list) : list_(std::move(list)) {}

  void add(const std::filesystem::path& path, Contents contents) {
    File& file = files_.emplace_back(File{path, std::move(contents.tensors)});
    file.index.emplace(file.tensors);
    if (files_.size() <= kMostOpenShareFiles) return;
    for (const StoredTensor& tensor : file.tensors) tensor.blob->file->rest();
  }

  const StoredTensor& find(size_t file, const std::string& name) const {
    const File& in = files_.at(file);
    const std::optional<size_t> found = in.index ? in.index->find(name) : std::nullopt;
    if (!found) {
      fail_on(in.path, quote(name), " should be here, says the list of shares, but is not. ",
              "Copy the whole checkpoint again.");
    }
    return in.tensors[*found];
  }

  // Names whose shares are tied get one blob, and so are tied too.
  StoredTensor join(const std::string& name, const Json& entry) {
    const auto shape = entry.at("shape").get<std::vector<int64_t>>();
    const auto strides = entry.at("strides").get<std::vector<int64_t>>();
    const StoredTensor& first = find(0, name);
    auto& blob = joined_[{first.blob.get(), first.start, first.numel()}];
    if (!blob) blob = join_bytes(name, first.dtype);
    const StoredTensor whole{.name = name,
                             .dtype = first.dtype,
                             .sizes = {shape.begin(), shape.end()},
                             .strides = {strides.begin(), strides.end()},
                             .blob = blob};
    whole.validate();
    if (std::cmp_not_equal(whole.nbytes(), blob->size) || whole.extent() != blob->size)
      refuse(name);
    return whole;
  }

 private:
  struct File {
    std::filesystem::path path;
    std::vector<StoredTensor> tensors;
    std::optional<NameIndex> index = {};
  };

  std::shared_ptr<const Blob> join_bytes(const std::string& name, at::ScalarType dtype) const {
    std::vector<StoredTensor> shares;
    shares.reserve(files_.size());
    Blob blob{list_};
    for (size_t file = 0; file < files_.size(); ++file) {
      const StoredTensor& share = shares.emplace_back(find(file, name));
      if (share.dtype != dtype || !share.is_contiguous()) refuse(name);
      blob.size += share.nbytes();
    }
    blob.read_apart = std::bind_front(&read_across, std::move(shares));
    return std::make_shared<Blob>(std::move(blob));
  }

  [[noreturn]] void refuse(const std::string& name) const {
    fail_on(list_->path(), "the shares of ", quote(name),
            " do not make up that tensor. Take all files from one checkpoint.");
  }

  std::shared_ptr<const InputFile> list_;
  std::deque<File> files_;
  std::map<std::tuple<const Blob*, uint64_t, int64_t>, std::shared_ptr<const Blob>> joined_;
};

}  // namespace

ShareList::ShareList(const std::vector<std::string>& files)
    : json_({{"format", kShareListFormat},
             {"version", kShareListVersion},
             {"files", files},
             {"tensors", Json::array()}}) {}

void ShareList::add_whole(const std::string& name) {
  json_["tensors"].push_back({{"name", name}});
}

void ShareList::add_shares(const std::string& name, const at::Tensor& like) {
  json_["tensors"].push_back(
      {{"name", name}, {"shape", like.sizes().vec()}, {"strides", like.strides().vec()}});
}

bool is_share_list(const Json& json) {
  return json.contains("format") && json["format"] == kShareListFormat;
}

Contents read_shares(const std::shared_ptr<const InputFile>& list, const Json& json,
                     const std::function<Contents(const std::filesystem::path&)>& read_file) try {
  if (json.at("version").get<double>() > kShareListVersion)
    fail_as_newer(list->path(), "list of shares");
  const auto names = json.at("files").get<std::vector<std::string>>();
  if (names.empty()) fail_on(list->path(), "it names no files. The file is damaged.");
  ShareFiles files(list);
  for (const std::string& name : names) {
    const std::filesystem::path path = shard_path(*list, name);
    files.add(path, read_file(path));
  }
  Contents all{.format = "shares in safetensors"};
  for (const Json& entry : json.at("tensors")) {
    const auto name = entry.at("name").get<std::string>();
    all.tensors.push_back(entry.contains("shape") ? files.join(name, entry) : files.find(0, name));
  }
  if (const std::string* twice = NameIndex(all.tensors).repeated())
    fail_on(list->path(), "it lists ", quote(*twice), " twice. The file is damaged.");
  return all;
} catch (const Json::exception& error) {
  fail_on(list->path(), "this list of shares is damaged: ", escape(error.what()), '.');
}

}  // namespace torchrig::detail
