#pragma once

#include <array>
#include <deque>
#include <set>

#include "torchrig/core/ownership.h"
#include "torchrig/parallel/batch_norm_interceptor.h"
#include "torchrig/sharding/fully_shard.h"
#include "torchrig/sharding/gradient_share.h"
#include "torchrig/sharding/negotiation.h"
#include "torchrig/sharding/share_holders.h"

namespace torchrig::detail {

/// One parameter of a fully sharded module, under all its names.
struct ShardedWeight {
  std::vector<at::Tensor> handles;
  /// On the handles' storage, whatever is done to them.
  at::Tensor blank;
  std::shared_ptr<Share> share;
  GradientShare gradient;
  size_t block = 0;
  size_t place_in_block = 0;
  /// For each narrow form, a flat tensor that stands for autocast's copy, once that is asked for.
  std::array<at::Tensor, kForms> twins = {};
  /// For each form, how many operators and nodes are using it.
  std::array<int, kForms> users = {};

  bool has_narrow_forms() const { return blank.dim() > 1 && blank.scalar_type() == at::kFloat; }
  at::ScalarType dtype_in(Form form) const;
};

/// A fully sharded module on one rank: what its wrapper, its graphs and its optimizer keep alive.
/// Its team's TransferScheduler moves its weights and gradients, and guards it.
class ShardedModel : public std::enable_shared_from_this<ShardedModel>, Immovable {
 public:
  /// A tensor's storage is that of a weight, or of one of its twins.
  struct Use {
    std::shared_ptr<ShardedModel> model;
    size_t index = 0;
    Form form = Form::kStored;

    explicit operator bool() const { return model != nullptr; }
    ShardedWeight& weight() const { return model->weights[index]; }
  };
  /// Any thread may ask.
  static Use find(const at::Tensor& tensor);

  ShardedModel(std::shared_ptr<ShareHolders> ranks, FullyShardOptions chosen, at::Device place)
      : holders(std::move(ranks)), options(std::move(chosen)), device(place) {}
  ~ShardedModel();

  /// Once all is filled in: registers it, and hooks its weights. Collective.
  void attach();
  /// Throws if the program has replaced a weight's data.
  void check_weights();
  /// A program's first register_hook() on a tensor removes all others.
  void renew_hooks();

  /// Transfers are ordered with one of a device's streams: that of its first use.
  void require_its_stream();

  /// In place of `weight.to(dtype)`, for a weight or a view of one. It has memory only while it is
  /// held, so autograd keeps no copy of the model.
  at::Tensor twin_of(const Use& use, const at::Tensor& weight, Form form);

  TransferScheduler& scheduler() const { return holders->scheduler(); }
  int64_t bytes_of_block(size_t block) const;

  const std::shared_ptr<ShareHolders> holders;
  const FullyShardOptions options;
  const at::Device device;
  int64_t number = 0;
  /// Whether every rank has all weights, in memory that they have in common.
  bool is_common = false;
  std::vector<ShardedWeight> weights;
  std::vector<std::vector<size_t>> blocks;
  /// From the first reduction on, if the weights are common: for each, all shares of its gradient.
  /// Undefined for one whose terms go through the transport.
  std::optional<std::vector<at::Tensor>> common_gradients;
  /// The weights whose gradients have been added to since they were last averaged over the teams.
  std::set<size_t> unaveraged;
  std::vector<at::Tensor> broadcast_buffers;
  std::shared_ptr<BatchNormInterceptor> batch_norm;
  /// The form of its last operator's autocast. A bias comes with the matrices of that form.
  Form usual_form = Form::kStored;

 private:
  void enter(const at::Tensor& tensor, size_t index, Form form);

  std::deque<Ownership> owned_;
  std::optional<c10::Stream> stream_;
};

/// The message of a twin without memory.
std::string absence_of_twin(const ShardedWeight& weight);

}  // namespace torchrig::detail
