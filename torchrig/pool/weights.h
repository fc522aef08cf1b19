#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <unordered_map>

#include "torchrig/core/ownership.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/module/tree.h"
#include "torchrig/pool/plan.h"
#include "torchrig/pool/region.h"

namespace torchrig::detail {

/// A module's weights, taken out of it. They come back from a file, or from host memory.
class Weights : Immovable {
 public:
  using Match = std::vector<std::pair<const ModuleTree::Slot*, StoredTensor>>;

  /// Other values for the weights, which are known to fit.
  struct Sources {
    std::filesystem::path path = {};
    LoadOptions options = {};
    Match match = {};
    /// Without a file: for each region its bytes, unless it keeps those that it has.
    std::vector<at::Tensor> hosts = {};
  };

  /// With an empty path, the module's present values are kept in host memory.
  Weights(ModuleTree tree, const std::filesystem::path& path, LoadOptions options,
          bool keep_in_memory, at::Device device, int64_t capacity, const std::string& name);

  /// For a module with one tensor, which has no values. A change of the file is an error.
  Weights(ModuleTree tree, const StoredTensor& source, at::Device device);
  /// Gives the module back the values that no file has.
  ~Weights();

  const ModuleTree& tree() const { return tree_; }
  Region* find(const at::Tensor& tensor) const;
  /// The regions of the tensors in these values and their lists, each once.
  std::vector<Region*> among(std::span<const c10::IValue> values) const;
  const std::vector<Region*>& order() const { return order_; }
  /// By Region::index.
  std::deque<Region>& regions() { return regions_; }
  int64_t room() const { return room_; }

  bool has_file() const { return !path_.empty(); }
  bool source_has_changed() const;
  /// Opens the file anew, after a failure or a change.
  void reopen();
  /// From now on, a change of the file is an error.
  void keep_to_this_version() { is_fixed_ = true; }
  /// As InputFile's.
  void rest() const;
  void wake() const;

  /// These read nothing that changes, so they need no lock.
  Sources sources_in(const std::filesystem::path& path, const LoadOptions& options) const;
  Sources sources_in(const NamedTensors& tensors) const;
  /// No region may have a place.
  void adopt(Sources sources);

  /// A mapping of the region's file, made on first use.
  std::byte* mapping_of(const Region& region);

  void make_absent(const Region& region) const;

  /// Whether a region has a `copy`, which lies outside the arena.
  std::atomic<bool> has_copies = false;

  LoadPlan plan() const;
  void follow(const LoadPlan& plan);
  /// Sets the order of use, and the places in it where groups start.
  void arrange(std::vector<Region*> order, const std::vector<size_t>& starts);

 private:
  void add_region(const std::vector<const ModuleTree::Slot*>& slots, const c10::Storage& storage);
  void use_sources(const Match& match);
  std::vector<at::Tensor> host_copies(
      const std::function<bool(const Region&, const at::Tensor& host)>& fill) const;

  ModuleTree tree_;
  std::deque<Ownership> owned_;
  std::filesystem::path path_;
  LoadOptions options_;
  at::Device device_;
  bool is_fixed_ = false;
  std::string absent_message_;
  std::deque<Region> regions_;
  std::vector<Region*> order_;
  std::unordered_map<const void*, Region*> by_storage_;
  std::map<std::shared_ptr<const InputFile>, std::shared_ptr<Mapping>> files_;
  int64_t room_ = 0;
};

}  // namespace torchrig::detail
