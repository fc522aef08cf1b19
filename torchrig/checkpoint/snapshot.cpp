#include "torchrig/checkpoint/snapshot.h"

#include <ATen/ATen.h>

#include "torchrig/checkpoint/shared_pieces.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

void copy_tensors_aside(NamedTensors& tensors, const NamedTensors& previous) {
  const at::NoGradGuard no_grad;
  const std::vector<size_t> first = first_of_same(tensors.values());
  std::unordered_set<const void*> reused;
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::Tensor& tensor = tensors[i].value();
    const at::Tensor* old = previous.find(tensors[i].key());
    if (first[i] != i) {
      tensor = tensors[first[i]].value();
    } else if (old != nullptr && old->sizes() == tensor.sizes() && old->dtype() == tensor.dtype() &&
               reused.insert(old->unsafeGetTensorImpl()).second) {
      tensor = old->copy_(tensor);
    } else {
      const c10::InferenceMode reusable(false);
      tensor = at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
    }
  }
}

// Readers have limits that writers lack.
void require_readable(const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    fail("This checkpoint could not be resumed, so it is not kept. ",
         "Track very many or deeply nested values as a few tensors. ", error.what());
  }
}

}  // namespace

void Snapshot::copy_aside(const Snapshot& previous) {
  const NamedTensors none;
  for (auto& [stem, set] : sets) {
    const auto old = previous.sets.find(stem);
    copy_tensors_aside(set.tensors, old != previous.sets.end() ? old->second.tensors : none);
  }
}

FileRecords Snapshot::write(const std::filesystem::path& folder,
                            const std::optional<std::filesystem::path>& previous) const {
  FileRecords files;
  for (const auto& [stem, json] : documents) {
    const std::filesystem::path path = folder / (stem + ".json");
    write_json(json, path);
    require_readable([&] { read_json(InputFile(path)); });
    files[path.filename()] = FileRecord::of(path);
  }
  for (const auto& [stem, set] : sets) {
    if (previous && is_worth_sharing(set)) {
      files.merge(write_shared_pieces(set, stem, folder, *previous));
    } else {
      const std::filesystem::path path = folder / (stem + ".safetensors");
      save_tensors(set.tensors, path);
      files[path.filename()] = FileRecord::of(path);
    }
    require_readable([&] { static_cast<void>(TensorFile(path_of_set(folder, stem))); });
  }
  return files;
}

std::string stem_of_share_list(const std::string& part) {
  return part + ".shares";
}

std::filesystem::path path_of_set(const std::filesystem::path& checkpoint,
                                  const std::string& stem) {
  std::filesystem::path whole = checkpoint / (stem + ".safetensors");
  const std::filesystem::path index = checkpoint / index_name(stem);
  for (const auto& path : {whole, index, checkpoint / concat(stem_of_share_list(stem), ".json")}) {
    if (std::filesystem::exists(path)) return path;
  }
  return whole;
}

}  // namespace torchrig::detail
