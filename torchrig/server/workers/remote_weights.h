#pragma once

#include "torchrig/pool/pipeline.h"
#include "torchrig/server/workers/exchange.h"

namespace torchrig::detail {

/// A model's weights in a worker. They are in the front's arena, and it asks the front for those
/// that have not arrived.
class RemoteWeights : public WeightSource, Immovable {
 public:
  RemoteWeights(const ModuleView& module, const ProgramFile& file, Exchange& exchange,
                std::byte* arena, at::Device device);

  const ModuleTree& tree() const { return weights_.tree(); }
  /// Points the module's storages to those places.
  void follow(const message::Offsets& places, bool streams);
  /// Fills in the page tables, which the first call would otherwise wait for.
  void touch() const;
  /// Sets it up if the next call needs one.
  void open_pipeline(std::optional<Pipeline>& pipeline);
  /// From now on that tensor has a copy in this process, which it may write to.
  void take_over(const at::Tensor& tensor);

  bool streams() const override { return streams_; }
  void hold(const std::vector<Region*>& regions) override;
  void let_go(const std::vector<Region*>& regions) override;
  at::Tensor look_up_early(Region& region, const at::Tensor& table,
                           const at::Tensor& indices) override;
  void note_write(Region& /*region*/) override {}

 private:
  static constexpr int64_t kAbsent = -1;
  static constexpr int64_t kOwn = -2;

  void ask(message::Any question);

  Exchange& exchange_;
  std::byte* arena_;
  at::Device device_;
  Weights weights_;
  std::vector<int64_t> places_;
  /// Held from hold() to let_go(), since TorchScript may run operators on several threads.
  std::recursive_mutex mutex_;
  bool streams_ = false;
};

}  // namespace torchrig::detail
