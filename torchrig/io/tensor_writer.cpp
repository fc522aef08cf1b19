#include "torchrig/io/tensor_writer.h"

#include <deque>
#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/core/sparse.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/unset.h"
#include "torchrig/io/json.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/shard_commit.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

// Each is held open until all are written.
constexpr size_t kMaxShards = 999;

// The end of the name that gives the format, such as ".pth.tar".
std::string format_ending(const std::filesystem::path& path) {
  const std::string name = path.filename();
  for (const std::string_view ending :
       {".safetensors", ".pt", ".pth", ".pth.tar", ".pt.tar", ".bin", ".ckpt"}) {
    if (lower_case(name).ends_with(ending)) return name.substr(name.size() - ending.size());
  }
  if (path.extension() == ".pt2")
    fail_on(path, "a .pt2 needs a program. Write it with save_program() of an exported module.");
  fail_on(path,
          "its extension names no format. Use .safetensors, .pt, .pth, .pth.tar, .bin or .ckpt.");
}

at::ScalarType dtype_in_file(const at::Tensor& tensor, const WriteOptions& options) {
  const bool casts = tensor.is_floating_point() && tensor.scalar_type() != at::kFloat4_e2m1fn_x2;
  return casts ? options.dtype.value_or(tensor.scalar_type()) : tensor.scalar_type();
}

int64_t bytes_in_file(const at::Tensor& tensor, const WriteOptions& options) {
  int64_t bytes = 0;
  for (const at::Tensor& part :
       has_sparse_layout(tensor) ? sparse_parts(tensor) : std::vector{tensor})
    bytes += part.numel() * static_cast<int64_t>(at::elementSize(dtype_in_file(part, options)));
  return bytes;
}

at::Tensor cast_for_file(const std::string& name, const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  const at::Tensor cast = tensor.detach().to(dtype);
  const auto finite = [](const at::Tensor& t) {
    return (has_sparse_layout(t) ? sparse_parts(t).back() : t).isfinite();
  };
  // Every type that is cast to holds all 8-bit floats but those of e8m0, which has no isfinite().
  const at::Tensor source = tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
  if (!at::equal(finite(source), finite(cast))) {
    fail(quote(name), " has values that are too large for ", dtype_name(dtype),
         ", and would become infinite. Use a type with more range, such as bfloat16 or float32.");
  }
  return cast;
}

// One call of save_tensors(). No file has its name before all of them are written.
class TensorWriter {
 public:
  TensorWriter(const NamedTensors& tensors, const std::filesystem::path& path,
               const Metadata& metadata, const WriteOptions& options, const ValuesOf& values_of)
      : tensors_(tensors),
        values_of_(values_of),
        path_(path),
        metadata_(metadata),
        options_(options),
        ending_(format_ending(path)),
        name_(path, ending_),
        first_(first_of_same(tensors.values())) {}

  void write() {
    if (!is_safetensors() && !metadata_.empty())
      fail_on(path_, "this format has no metadata. Use .safetensors.");
    const std::vector<std::vector<size_t>> shards = divide();
    std::deque<AtomicFile> files;
    for (const auto& shard : shards) {
      files.emplace_back(name_.shard(files.size() + 1, shards.size()));
      write_file(shard, files.back());
    }
    if (options_.max_shard_bytes == 0) {
      files[0].commit();
      return;
    }
    name_.commit(files, [&](const auto& paths) { write_index(shards, paths); });
  }

 private:
  bool is_safetensors() const { return lower_case(ending_) == ".safetensors"; }

  // A tie is in the shard of its first name.
  std::vector<std::vector<size_t>> divide() const {
    std::vector<std::vector<size_t>> shards(1);
    std::vector<size_t> shard_of(tensors_.size());
    int64_t filled = 0;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const int64_t bytes = first_[i] == i ? bytes_in_file(*tensors_[i], options_) : 0;
      if (options_.max_shard_bytes > 0 && filled > 0 && bytes > 0 &&
          filled + bytes > options_.max_shard_bytes) {
        shards.emplace_back();
        filled = 0;
      }
      filled += bytes;
      shard_of[i] = first_[i] == i ? shards.size() - 1 : shard_of[first_[i]];
      shards[shard_of[i]].push_back(i);
    }
    if (shards.size() > kMaxShards) {
      fail_on(path_, "it would have ", shards.size(), " shards, past the limit of ", kMaxShards,
              ". Allow larger ones.");
    }
    return shards;
  }

  // A dense tensor is fetched and cast only when it is written, and has a blank until then.
  void write_file(const std::vector<size_t>& chosen, AtomicFile& file) const {
    NamedTensors tensors("Tensor");
    std::unordered_map<const void*, size_t> blanks;
    for (const size_t i : chosen) {
      const auto& [name, tensor] = tensors_[i].pair();
      const at::ScalarType dtype = dtype_in_file(tensor, options_);
      if (first_[i] != i) {
        tensors.insert(name, at::Tensor(tensors[tensors_[first_[i]].key()]));
      } else if (has_sparse_layout(tensor)) {
        tensors.insert(name, cast_for_file(name, tensor, dtype));
      } else {
        const at::Tensor blank =
            without_memory(tensor.sizes(), checked_strides(tensor.sizes()), dtype);
        blanks.emplace(tensors.insert(name, blank).unsafeGetTensorImpl(), i);
      }
    }
    const ValuesOf fill = [&](const at::Tensor& given) {
      const auto blank = blanks.find(given.unsafeGetTensorImpl());
      if (blank == blanks.end()) return given;
      const auto& [name, tensor] = tensors_[blank->second].pair();
      return cast_for_file(name, values_of_(tensor), given.scalar_type());
    };
    if (is_safetensors()) {
      write_safetensors(tensors, metadata_, file, fill);
      return;
    }
    c10::Dict<std::string, at::Tensor> dict;
    for (const auto& item : tensors) dict.insert(item.key(), *item);
    write_torch_archive(dict, file, fill);
  }

  void write_index(const std::vector<std::vector<size_t>>& shards,
                   const std::vector<std::filesystem::path>& paths) const {
    Json map = Json::object();
    int64_t total = 0;
    for (size_t s = 0; s < shards.size(); ++s) {
      for (const size_t i : shards[s]) {
        if (first_[i] == i) total += bytes_in_file(*tensors_[i], options_);
        // Other readers of safetensors do not see the later names of a tie.
        if (first_[i] == i || !is_safetensors()) map[tensors_[i].key()] = paths[s].filename();
      }
    }
    write_json({{"metadata", {{"total_size", total}}}, {"weight_map", std::move(map)}},
               name_.index());
  }

  const NamedTensors& tensors_;
  const ValuesOf& values_of_;
  const std::filesystem::path& path_;
  const Metadata& metadata_;
  const WriteOptions& options_;
  std::string ending_;
  ShardedName name_;
  std::vector<size_t> first_;
};

}  // namespace

void require_saveable(const at::Tensor& tensor, const std::string& what) {
  if (!tensor.defined() || tensor.is_meta()) {
    fail(what, " has no values to save: it is undefined or on the meta device.");
  }
  require_values(tensor);
  if ((tensor.layout() != at::kStrided && !has_sparse_layout(tensor)) || tensor.is_quantized() ||
      tensor.is_nested()) {
    fail(what, " is quantized, nested or opaque. Convert it to a plain tensor to save it.");
  }
}

void write_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                   const Metadata& metadata, const WriteOptions& options,
                   const ValuesOf& values_of) {
  if (options.max_shard_bytes < 0) fail("max_shard_bytes must be 0 or more.");
  if (options.dtype &&
      (!at::isFloatingType(*options.dtype) || at::elementSize(*options.dtype) < 2)) {
    fail("Tensors cannot be cast to ", dtype_name(*options.dtype),
         ". Use float16, bfloat16, float32 or float64.");
  }
  for (const auto& item : tensors) require_saveable(*item, quote(item.key()));
  TensorWriter(tensors, path, metadata, options, values_of).write();
}

void copy_tensors(const TensorFile& file, const std::filesystem::path& path,
                  const Metadata& metadata, const WriteOptions& options) {
  const Contents& contents = contents_of(file);
  contents.require_whole(file.path());
  const std::vector<size_t> first = first_of_same(contents.tensors);
  NamedTensors tensors("Tensor");
  std::unordered_map<const void*, const StoredTensor*> blanks;
  for (size_t i = 0; i < first.size(); ++i) {
    const StoredTensor& stored = contents.tensors[i];
    at::Tensor tensor;
    if (first[i] != i) {
      tensor = tensors[first[i]].value();
    } else if (stored.blob->sparse) {
      tensor = file.read(stored.name);
    } else {
      tensor = without_memory(stored.sizes, checked_strides(stored.sizes), stored.dtype);
      blanks.emplace(tensor.unsafeGetTensorImpl(), &stored);
    }
    tensors.insert(stored.name, std::move(tensor));
  }
  write_tensors(tensors, path, metadata, options, [&](const at::Tensor& blank) {
    return file.read(blanks.at(blank.unsafeGetTensorImpl())->name);
  });
}

}  // namespace torchrig::detail

namespace torchrig {

void save_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                  const Metadata& metadata) {
  save_tensors(tensors, path, metadata, {});
}

void save_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                  const Metadata& metadata, const WriteOptions& options) {
  detail::write_tensors(tensors, path, metadata, options, std::identity());
}

void save_object(const c10::IValue& value, const std::filesystem::path& path) {
  if (detail::lower_case(path.extension()) == ".safetensors") {
    detail::fail_on(path, "safetensors holds only named tensors. Use .pt, or save_tensors().");
  }
  detail::AtomicFile file(path);
  detail::write_torch_archive(value, file);
  file.commit();
}

}  // namespace torchrig
