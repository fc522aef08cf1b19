#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/ownership.h"
#include "torchrig/core/scope.h"

// Note [Shares]
// A fully sharded tensor keeps its shape, dtype and device, so that its module looks as it did. But
// its storage has no memory, or only memory that other ranks have too and that refuses writes. What
// this rank keeps, one shard in memory order, is in a Share. The storage owns that, so the values
// last as long as any tensor that stands for them.
namespace torchrig::detail {

class Share;

/// The ranks that hold the shares of some tensors, as the rooms that know no ranks see them.
class Holders : Immovable {
 public:
  virtual ~Holders() = default;

  /// The world's numbers for all that call together, with the teams that repeat the shares.
  virtual const std::vector<int>& world_ranks() const = 0;
  virtual bool is_first_rank() const = 0;
  /// Collective. Runs `work` on each, and returns the first rank's result. If it throws on any, all
  /// throw.
  virtual std::string of_first_rank(const char* what, const std::function<std::string()>& work) = 0;
  void together(const char* what, const std::function<void()>& work);
  /// Collective. Throws the complaint on all ranks unless they pass one text.
  void require_same(const char* what, const std::string& text, const char* complaint);
  /// Collective. All shares in one flat tensor.
  virtual at::Tensor gather(const char* what, const Share& share) = 0;
  /// Ends all use of the shares on this rank, and forgets what was gathered.
  virtual void before_write() = 0;
};

/// This rank's part of a fully sharded tensor. See Note [Shares]. The thread that trains uses it.
class Share : public std::enable_shared_from_this<Share>, Immovable {
 public:
  struct Parts {
    std::string name;
    std::shared_ptr<Holders> holders;
    /// Flat: the elements from `begin` on, in memory order.
    at::Tensor values;
    int64_t begin = 0;
    /// Flat: all elements, if `values` is a part of memory that all holders have.
    at::Tensor common = {};
  };

  /// Takes the memory of `handles`, which are names for all of one storage.
  static std::shared_ptr<Share> make(at::TensorList handles, Parts parts);
  /// That of the tensor's storage, or null. Any thread may ask.
  static std::shared_ptr<Share> of(const at::Tensor& tensor);
  /// The same, but null while gather() has the tensor whole.
  static std::shared_ptr<Share> unless_gathered(const at::Tensor& tensor);

  Share(at::TensorList handles, Parts parts);

  const std::string& name() const { return parts_.name; }
  const std::shared_ptr<Holders>& holders() const { return parts_.holders; }
  int64_t begin() const { return parts_.begin; }
  int64_t whole_numel() const { return whole_numel_; }
  const at::Tensor& common() const { return parts_.common; }
  /// Whatever state it is in.
  const at::Tensor& memory() const { return parts_.values; }

  /// These throw while it is gathered, and the first also while it lacks values.
  const at::Tensor& values() const;
  /// The caller fills all of it. Other ranks may read it at once, so they must be waiting.
  const at::Tensor& values_to_write();
  /// Writes this rank's part of `whole`, which has the shape of `handle`.
  void assign(const at::Tensor& handle, const at::Tensor& whole);

  bool has_values() const { return lack_.empty(); }
  void require_values() const;
  /// Until the next write, each use fails with the name and this text.
  void lose_values(const std::string& why);

  /// Gives the storage this memory, until rest().
  void bind(const at::Tensor& flat, bool is_gathered = false);
  void rest();
  bool is_gathered() const { return is_gathered_; }
  void require_not_gathered() const;

  /// Why a write is refused.
  std::string refusal_of_writes() const;

 private:
  c10::Storage storage() const;

  Parts parts_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::optional<Ownership> ownership_;
  std::vector<c10::VariableVersion> versions_;
  int64_t whole_numel_;
  std::string absence_;
  std::string lack_;
  bool is_gathered_ = false;
};

/// A new fully sharded tensor with the layout and the holders of `handle`, and these values.
at::Tensor sharded_like(const at::Tensor& handle, const at::Tensor& values);

/// Those of the tensors that are sharded and not gathered, or null if none is. Throws if they
/// differ.
std::shared_ptr<Holders> holders_of(at::TensorList tensors);

/// Throws if the tensor is fully sharded. `cure` follows the message.
void require_unsharded(const at::Tensor& tensor, const std::string& name, const char* cure);

}  // namespace torchrig::detail
