#pragma once

#include "torchrig/io/contents.h"
#include "torchrig/io/json.h"

// A module whose tensors several ranks have written, each its own shares into a file of its own.
// A list in JSON joins them. docs/checkpoints.md has the format.
namespace torchrig::detail {

/// Builds such a list. The first file also has the tensors that are whole.
class ShareList {
 public:
  explicit ShareList(const std::vector<std::string>& files);

  void add_whole(const std::string& name);
  /// Each file has a flat tensor of this name, with the next elements of `like` in memory order.
  void add_shares(const std::string& name, const at::Tensor& like);

  const Json& json() const { return json_; }

 private:
  Json json_;
};

bool is_share_list(const Json& json);

/// Lists the tensors as whole ones. Reading a part of one touches only the files that have it.
Contents read_shares(const std::shared_ptr<const InputFile>& list, const Json& json,
                     const std::function<Contents(const std::filesystem::path&)>& read_file);

}  // namespace torchrig::detail
