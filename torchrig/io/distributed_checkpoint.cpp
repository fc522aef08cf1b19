#include "torchrig/io/distributed_checkpoint.h"

#include <set>

#include <ATen/ATen.h>

#include "torchrig/io/pickled_tensors.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/shards.h"

namespace torchrig::detail {
namespace {

// A range of a rank's file, which holds a whole archive from torch.save.
struct ChunkRecord {
  std::filesystem::path path;
  uint64_t offset = 0;
  uint64_t length = 0;

  Contents list(std::shared_ptr<const InputFile> file) const {
    TorchArchive archive(ZipArchive(std::move(file), offset, length));
    return list_tensors(archive);
  }
};

struct Chunk {
  ChunkRecord record;
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;

  at::Tensor part_of(at::Tensor whole) const {
    for (size_t d = 0; d < sizes.size(); ++d)
      whole = whole.narrow(static_cast<int64_t>(d), offsets[d], sizes[d]);
    return whole;
  }
};

// A job may have had more ranks than a process may have open files, so each is opened in turn.
at::Tensor join_chunks(const std::vector<Chunk>& chunks, const StoredTensor& like,
                       const InputFile& metadata) {
  const at::Tensor whole = at::empty(like.sizes, like.dtype);
  const at::Tensor covered = at::zeros(like.sizes, at::kBool);
  for (const Chunk& chunk : chunks) {
    const Contents contents = chunk.record.list(std::make_shared<InputFile>(chunk.record.path));
    if (contents.tensors.size() != 1 || contents.tensors[0].dtype != like.dtype ||
        at::IntArrayRef(contents.tensors[0].sizes) != at::IntArrayRef(chunk.sizes)) {
      fail_on(chunk.record.path, "its chunk of ", quote(like.name),
              " is not what the metadata describes. ", "Get all files from one checkpoint.");
    }
    contents.tensors[0].read_into(chunk.part_of(whole));
    chunk.part_of(covered).fill_(true);
  }
  if (!covered.all().item<bool>())
    fail_on(metadata.path(), "the chunks of ", quote(like.name),
            " leave a gap. The checkpoint is incomplete.");
  return whole;
}

class DistributedLister {
 public:
  explicit DistributedLister(const std::filesystem::path& folder)
      : file_(std::make_shared<InputFile>(folder / kDistributedMetadata)),
        bytes_(read_metadata(*file_)),
        // It has about 28 values in 140 bytes for each chunk, and a large job has many chunks.
        reader_(bytes_, file_->path(), std::max(PickleReader::kMaxValues, bytes_.size() / 4)),
        limits_(file_->path(), bytes_.size()) {}

  Contents list() && {
    const PickleValue& root = reader_.next();
    const PickleItems& records = attribute(root, "storage_data").items;
    for (size_t i = 0; i + 1 < records.size(); i += 2) add_record(*records[i], *records[i + 1]);
    const PickleItems& entries = attribute(root, "state_dict_metadata").items;
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const std::string name(entries[i]->text);
      limits_.spend(name.size());
      if (entries[i + 1]->class_name().ends_with(".BytesStorageMetadata")) {
        add_other_value(name);
      } else {
        add_tensor(name, *entries[i + 1]);
      }
    }
    add_sections(root.state->find("planner_data"));
    return std::move(contents_);
  }

 private:
  static std::string read_metadata(const InputFile& file) {
    if (file.size() > kMaxHeaderBytes) fail_on(file.path(), "it is past the limit of 100 MB.");
    return file.read(0, file.size());
  }

  [[noreturn]] void reject(const std::string& what) const {
    fail_on(file_->path(), what, ". The checkpoint is incomplete or damaged.");
  }

  const PickleValue& attribute(const PickleValue& object, std::string_view name) const {
    const PickleValue* found = object.state != nullptr && object.state->items.size() < 100
                                   ? object.state->find(name)
                                   : nullptr;
    if (found == nullptr) reject("it has no " + quote(name));
    return *found;
  }

  std::vector<int64_t> dimensions(const PickleValue& object, std::string_view name) const {
    auto found = dimensions_of(attribute(object, name));
    if (!found) reject("its " + quote(name) + " is no shape");
    return *found;
  }

  void add_record(const PickleValue& index, const PickleValue& info) {
    const std::string name(attribute(index, "fqn").text);
    const std::string relative(attribute(info, "relative_path").text);
    limits_.spend(name.size() + relative.size());
    const ChunkRecord record{anchored(shard_path(*file_, relative)),
                             static_cast<uint64_t>(attribute(info, "offset").integer),
                             static_cast<uint64_t>(attribute(info, "length").integer)};
    const PickleValue* transforms = info.state->find("transform_descriptors");
    if (record.path.extension() == ".safetensors" ||
        (transforms != nullptr && !transforms->items.empty())) {
      fail_on(file_->path(),
              "its chunks are compressed or in safetensors. In Python, join them with ",
              "torch.distributed.checkpoint.format_utils.dcp_to_torch_save.");
    }
    const auto [size, is_new] = file_sizes_.emplace(record.path, 0);
    if (is_new) size->second = InputFile(record.path).size();
    if (record.offset > size->second || record.length > size->second - record.offset)
      fail_on(record.path, "it ends before ", quote(name),
              " does. The file is truncated; copy it again.");
    const PickleValue* offsets = index.state->find("offset");
    records_[{name, offsets != nullptr ? dimensions_of(*offsets).value_or(Offsets()) : Offsets()}] =
        record;
  }

  const ChunkRecord& record_of(const std::string& name, const std::vector<int64_t>& offsets) const {
    const auto found = records_.find({name, offsets});
    if (found == records_.end()) reject("it does not say where " + quote(name) + " is");
    return found->second;
  }

  void add_tensor(const std::string& name, const PickleValue& entry) {
    const PickleValue* properties = attribute(entry, "properties").state;
    const std::string type = properties != nullptr && !properties->items.empty()
                                 ? properties->items[0]->class_name()
                                 : "";
    const auto dtype = dtype_from_name(type.substr(type.find('.') + 1));
    if (!dtype)
      return contents_.unreadable.push_back(
          {name, "of the dtype " + quote(type) + ". Save it as another"});
    const std::vector<int64_t> shape = dimensions(entry, "size");
    const StoredTensor like = computed_tensor(name, *dtype, shape, file_, nullptr);
    std::vector<Chunk> chunks;
    int64_t missing = like.numel();
    for (const PickleValue* listed : attribute(entry, "chunks").items) {
      limits_.spend(name.size());
      Chunk chunk{{}, dimensions(*listed, "offsets"), dimensions(*listed, "sizes")};
      if (std::ranges::count(chunk.sizes, 0) > 0) continue;
      bool fits = chunk.offsets.size() == shape.size() && chunk.sizes.size() == shape.size();
      for (size_t d = 0; fits && d < shape.size(); ++d)
        fits = chunk.offsets[d] >= 0 && chunk.sizes[d] > 0 &&
               chunk.sizes[d] <= shape[d] - chunk.offsets[d];
      if (!fits) reject("a chunk of " + quote(name) + " lies outside it");
      chunk.record = record_of(name, chunk.offsets);
      const int64_t numel = c10::multiply_integers(chunk.sizes);
      if (std::cmp_greater(numel, chunk.record.length))
        reject("a chunk of " + quote(name) + " is too short");
      missing = std::max<int64_t>(0, missing - numel);
      chunks.push_back(std::move(chunk));
    }
    if (missing > 0) reject("the chunks of " + quote(name) + " leave a gap");
    contents_.tensors.push_back(
        computed_tensor(name, *dtype, shape, file_,
                        [chunks, like, file = file_] { return join_chunks(chunks, like, *file); }));
  }

  // Mostly a number, but it may have tensors in it.
  void add_other_value(const std::string& name) {
    const ChunkRecord& record = record_of(name, {});
    if (!open_ || open_->path() != record.path) open_ = std::make_shared<InputFile>(record.path);
    Contents inside = record.list(open_);
    for (StoredTensor& tensor : inside.tensors) {
      tensor.name = tensor.name == "tensor" ? name : name + '.' + tensor.name;
      tensor.incidental = true;
      contents_.tensors.push_back(std::move(tensor));
    }
    for (const Unreadable& part : inside.unreadable)
      contents_.unreadable.push_back(
          {part.name.empty() ? name : name + '.' + part.name, part.what});
  }

  // It has each name's path in the nested dict that was saved.
  void add_sections(const PickleValue* paths) {
    std::set<std::string_view> sections;
    for (size_t i = 0; paths != nullptr && i + 1 < paths->items.size(); i += 2) {
      const PickleItems& path = paths->items[i + 1]->items;
      if (path.size() > 1 && !records_.contains({std::string(paths->items[i]->text), {}}))
        sections.insert(path[0]->text);
    }
    contents_.sections = {sections.begin(), sections.end()};
  }

  using Offsets = std::vector<int64_t>;
  std::shared_ptr<const InputFile> file_;
  std::string bytes_;
  PickleReader reader_;
  WalkLimits limits_;
  std::map<std::filesystem::path, uint64_t> file_sizes_;
  std::map<std::pair<std::string, Offsets>, ChunkRecord> records_;
  std::shared_ptr<const InputFile> open_;
  Contents contents_{.format = "torch.distributed.checkpoint"};
};

}  // namespace

Contents read_distributed_checkpoint(const std::filesystem::path& folder) {
  return DistributedLister(folder).list();
}

}  // namespace torchrig::detail
