// See Note [Digests].

#include "torchrig/module/digest.h"

#include <algorithm>
#include <charconv>

#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

// Its value is the version, and then hexadecimal digits.
constexpr const char* kBaseDigestKey = "torchrig.base_digest";
constexpr std::string_view kDigestVersion = "1:";

}  // namespace

bool counts_in_digest(const ModuleTree::Slot& slot) {
  return slot.is_parameter || slot.key == "running_mean" || slot.key == "running_var";
}

uint64_t digest_of(const at::Tensor& tensor) {
  const at::Tensor values = plain_cpu(tensor.layout() == at::kStrided ? tensor : tensor.to_dense());
  // Not through bytes_of(), which counts as a write to a weight that is shared.
  return std::stoull(
      checksum({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()}), nullptr,
      16);
}

void record_base_digest(const ModuleTree& tree, const std::vector<bool>& is_saved,
                        Metadata& metadata) {
  std::vector<bool> is_replaced(tree.slots.size());
  for (size_t i = 0; i < tree.slots.size(); ++i) {
    if (is_saved[i]) is_replaced[tree.slots[i].first] = true;
  }
  std::vector<at::Tensor> others;
  for (size_t i = 0; i < tree.slots.size(); ++i) {
    if (counts_in_digest(tree.slots[i]) && tree.slots[i].first == i && !is_replaced[i])
      others.push_back(tree.slots[i].tensor);
  }
  const auto lacks_values = [](const at::Tensor& tensor) {
    return tensor.is_meta() || Share::of(tensor) ||
           (tensor.has_storage() && is_absent(tensor.storage()));
  };
  if (others.empty() || std::ranges::any_of(others, lacks_values)) return;
  uint64_t sum = 0;
  for (const at::Tensor& tensor : others) sum += digest_of(tensor);
  metadata.emplace(kBaseDigestKey, concat(kDigestVersion, std::hex, sum));
}

std::optional<uint64_t> recorded_base_digest(const TensorFile& file) {
  const auto found = file.metadata().find(kBaseDigestKey);
  if (found == file.metadata().end()) return std::nullopt;
  const std::string_view text = found->second;
  if (!text.starts_with(kDigestVersion)) fail_as_newer(file.path(), "digest of a base");
  uint64_t digest = 0;
  const auto [end, error] =
      std::from_chars(text.begin() + kDigestVersion.size(), text.end(), digest, 16);
  if (error != std::errc() || end != text.end())
    fail_on(file.path(), "its ", kBaseDigestKey, " is damaged. Save it again.");
  return digest;
}

}  // namespace torchrig::detail
