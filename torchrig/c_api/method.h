#pragma once

#include <deque>

#include "torchrig/c_api/tensor.h"
#include "torchrig/exported/exported.h"
#include "torchrig/parallel/ddp.h"

namespace torchrig::c_api {

/// A method as C sees it in one mode of its model: flat lists of tensors in, and out.
class Method : detail::Immovable {
 public:
  Method(const Exported& net, std::string name);

  const std::string& name() const { return name_; }
  const torchrig_signature& signature() const { return signature_; }

  struct Call {
    std::span<const torchrig_tensor* const> inputs;
    std::span<torchrig_tensor*> outputs;
    bool is_recorded;
    at::Device device;
    /// Null unless the model is distributed.
    const Ddp<ExportedImpl>* ddp;
  };
  void call(const Call& call) const;

 private:
  /// What a torchrig_value_info points to.
  struct Value {
    std::string name;
    std::vector<int64_t> sizes;
    torchrig_value_info info;
  };

  const torchrig_value_info* add_value(const ExportedValue& value);
  void check_counts(const Call& call) const;

  std::string name_;
  ExportedMethod method_;
  /// With the fixed ones.
  std::vector<ExportedValue> all_inputs_;
  std::deque<Value> values_;
  std::vector<const torchrig_value_info*> inputs_;
  std::vector<const torchrig_value_info*> outputs_;
  std::string text_;
  torchrig_signature signature_{};
};

}  // namespace torchrig::c_api
