#pragma once

#include <map>

#include "torchrig/c_api/method.h"

namespace torchrig::c_api {

/// What a model's handle shares with the optimizers and the checkpoints that were made for it.
/// Whatever it has described to C stays at its address.
class Model : detail::Immovable {
 public:
  Model(Exported module, at::Device device);

  const torchrig_model_info& info() const { return info_; }
  /// For the present mode. Null is forward().
  const Method& method(const char* name) const;
  const at::Tensor& weight(const std::string& name) const;

  void set_training(bool is_training);
  void freeze();
  void require_unfrozen() const;

  Exported net;
  at::Device device;
  std::optional<Ddp<ExportedImpl>> ddp;
  bool has_had_optimizer = false;

 private:
  enum class Mode : uint8_t { AsExported, Training, Eval };
  void enter(Mode mode);

  std::map<Mode, std::deque<Method>> methods_by_mode_;
  const std::deque<Method>* methods_ = nullptr;
  std::map<std::string, at::Tensor> weights_;
  std::vector<const char*> method_names_;
  std::vector<const char*> parameter_names_;
  std::vector<const char*> buffer_names_;
  torchrig_model_info info_{};
};

}  // namespace torchrig::c_api

struct torchrig_model : torchrig::c_api::Handle<0x6c65646f6d2e6772> {
  static constexpr const char* kTypeName = "torchrig_model";
  std::shared_ptr<torchrig::c_api::Model> shared;
};
