#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <unordered_map>

#include <c10/core/Event.h>

#include "torchrig/io/stored_tensor.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/module/tree.h"
#include "torchrig/serve/plan.h"

namespace torchrig::detail {

using Fence = std::shared_ptr<c10::Event>;

/// One storage of a pooled model: the unit that is placed, copied and waited for.
struct Region {
  /// A tensor in the storage, and where its values come from.
  struct Part {
    std::string name;
    at::Tensor layout;  ///< On the meta device.
    StoredTensor stored = {};
  };

  c10::Storage storage;
  int64_t bytes = 0;
  std::vector<Part> parts = {};
  at::Tensor host = {};  ///< Its bytes, if they are kept in host memory.
  bool verified = true;
  size_t group = 0;
  size_t position = 0;  ///< In the order of use.

  // Guarded by the pool's mutex.
  int64_t offset = -1;          ///< In the arena; negative if it has no place.
  std::byte* mapped = nullptr;  ///< Where it is in a mapping of its file, if it is used from there.
  int pending = 0;              ///< Transfers that have not ended.
  int busy = 0;                 ///< Operators that are using it.
  bool bound = false;           ///< Whether its storage points at its memory.
  uint64_t last_use = 0;
  Fence arrival = nullptr;

  const std::string& name() const { return parts[0].name; }
  int64_t room() const;
  bool is_placed() const { return offset >= 0; }
  /// Whether its bytes are in a file just as they are in memory.
  bool is_verbatim() const;
  uint64_t file_offset() const { return parts[0].stored.blob->offset + parts[0].stored.start; }
  /// Fills CPU memory with its bytes, from its file.
  void read(std::span<std::byte> out) const;
};

/// A module's weights, taken out of it. They come back from a file, or from host memory.
class Weights : Immovable {
 public:
  /// With an empty path, the module's present values are kept in host memory.
  Weights(const ModuleView& module, const std::filesystem::path& path, LoadOptions options,
          bool keep_in_memory, at::Device device, int64_t capacity, const std::string& name);

  ~Weights();

  Region* find(const at::Tensor& tensor) const;
  const std::vector<Region*>& order() const { return order_; }
  int64_t room() const { return room_; }

  bool has_file() const { return !path_.empty(); }
  bool source_has_changed() const;
  /// Opens the file anew, after a failure or a change.
  void reopen();

  /// A mapping of the region's file, made on first use.
  std::byte* mapping_of(const Region& region);

  void make_absent(const Region& region) const;

  LoadPlan plan() const;
  void follow(const LoadPlan& plan);
  /// Sets the order of use, and the places in it where groups start.
  void arrange(std::vector<Region*> order, const std::vector<size_t>& starts);

 private:
  using Match = std::vector<std::pair<const ModuleTree::Slot*, StoredTensor>>;

  void add_region(const std::vector<const ModuleTree::Slot*>& slots, const c10::Storage& storage);
  void use_sources(const Match& match);
  void copy_to_host(at::Device device,
                    const std::function<void(const Region&, const at::Tensor& host)>& fill);

  ModuleTree tree_;
  std::filesystem::path path_;
  LoadOptions options_;
  std::string absent_message_;
  std::deque<Region> regions_;
  std::vector<Region*> order_;
  std::unordered_map<const void*, Region*> by_storage_;
  std::map<std::shared_ptr<const InputFile>, std::shared_ptr<Mapping>> files_;
  int64_t room_ = 0;
};

/// Gives tied tensors one new storage on a device, which has no memory yet.
c10::Storage rehome(at::TensorList handles, at::Device device, const std::string& absent_message);

}  // namespace torchrig::detail
