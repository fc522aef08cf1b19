#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"
#include "torchrig/sharding/share_holders.h"

namespace torchrig::detail {

/// Follows a module's constructor, which all ranks run, and keeps only the weights that it touched
/// last whole. Of the others each rank keeps its share of rank 0's values, and they are gathered if
/// the constructor comes back to them. Every operator runs as it would have, so the values and the
/// generators end as in an unsharded run. It belongs to the thread that made it.
class Construction : public Interceptor, Immovable {
 public:
  Construction(ShareHolders& holders, int64_t most_whole_bytes)
      : holders_(holders), most_whole_bytes_(most_whole_bytes) {}

  void intercept(OperatorCall& call) override;

  /// The share of a weight that was cut, which is then forgotten. Undefined for any other tensor.
  at::Tensor release_share(const at::Tensor& weight);
  /// Makes the tensor whole, if its storage was cut. Collective.
  void restore(const at::Tensor& tensor);
  /// The same for all that are left. Collective.
  void restore_rest();

 private:
  struct Whole {
    TensorIdentity tensor;
    /// Whether it has been seen to need a gradient. It may have been frozen since.
    bool was_weight;
  };
  struct Cut {
    TensorIdentity weight;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t numel;
    at::Tensor share;
    int64_t number;
  };

  void touch(const at::Tensor& tensor, bool was_weight);
  bool can_cut(const at::Tensor& tensor) const;
  void cut_oldest(const std::vector<at::Tensor>& in_use);
  void cut(const at::Tensor& weight);
  void restore(const Cut& cut);

  ShareHolders& holders_;
  int64_t most_whole_bytes_;
  /// The large tensors that are whole, and may be weights, from the one touched longest ago.
  std::list<Whole> whole_;
  std::unordered_map<const void*, Cut> cuts_;
  int64_t cuts_made_ = 0;
  int64_t next_sweep_ = 0;
};

}  // namespace torchrig::detail
