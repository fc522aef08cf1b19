#include "torchrig/variants/source.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "torchrig/core/intercept.h"
#include "torchrig/io/contents.h"
#include "torchrig/module/digest.h"

namespace torchrig::detail {
namespace {

std::filesystem::path tensors_in_folder(const std::filesystem::path& folder) {
  const auto* const found = std::ranges::find_if(kVariantFiles, [&](const char* name) {
    return static_cast<bool>(FileStamp::of(folder / name));
  });
  if (found == kVariantFiles.end())
    fail_on(folder, "it has neither ", kVariantFiles.front(), " nor ", kVariantFiles.back(),
            ". Give the folder that the variant was saved to.");
  if (found != &kVariantFiles.back() && FileStamp::of(folder / kVariantFiles.back()))
    fail_on(folder, "it has both ", *found, " and ", kVariantFiles.back(),
            ", so it is ambiguous which is the variant. Remove one.");
  return folder / *found;
}

}  // namespace

VariantSource VariantSource::read(const std::filesystem::path& path) {
  std::error_code ignored;  // Opening it gives the reason.
  VariantSource source{std::filesystem::is_directory(path, ignored) ? tensors_in_folder(path)
                                                                    : path};
  if (source.path.stem() == "adapter_model")
    source.lora = LoraConfig::read(source.path.parent_path() / kAdapterConfig);
  const TensorFile file = TensorFile(source.path).select();
  const Contents& contents = contents_of(file);
  contents.require_whole(source.path);
  source.base_digest = recorded_base_digest(file);
  source.tensors.reserve(contents.tensors.size());
  bool has_one_file = !contents.tensors.empty();
  for (const StoredTensor& stored : contents.tensors) {
    has_one_file = has_one_file && stored.blob->file == contents.tensors[0].blob->file;
    if (stored.layout() != at::kStrided)
      fail_on(source.path, quote(stored.name), " is sparse. Save it dense.");
    source.tensors.push_back(
        {stored.name, stored.dtype, {stored.sizes.begin(), stored.sizes.end()}, [stored] {
           stored.verify();
           return stored.read();
         }});
  }
  if (has_one_file) source.file = contents.tensors[0].blob->file;
  return source;
}

VariantSource VariantSource::of(const NamedTensors& tensors, std::optional<LoraConfig> lora) {
  const NoInterception hidden;
  VariantSource source{"The variant", std::move(lora)};
  for (const auto& item : tensors) {
    require_saveable(*item, quote(item.key()));
    source.tensors.push_back(
        {item.key(), item->scalar_type(), item->sizes().vec(),
         [copy = item->detach().to_dense().to(at::kCPU, item->scalar_type(), false,
                                              /*copy=*/true)] { return copy; }});
  }
  return source;
}

}  // namespace torchrig::detail
