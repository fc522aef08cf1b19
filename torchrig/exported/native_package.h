#pragma once

#include "torchrig/exported/call_form.h"

namespace torch::inductor {
class AOTIModelPackageLoader;
}  // namespace torch::inductor

namespace torchrig::detail {

/// A program that AOTInductor compiled. Making one runs the archive's native code. LibTorch's
/// runner lets the calls of several threads take turns.
class NativePackage {
 public:
  explicit NativePackage(const Pt2Archive& archive);

  /// Only their names are known.
  const std::vector<ExportedValue>& inputs() const { return inputs_; }
  const std::vector<ExportedValue>& outputs() const { return outputs_; }

  c10::IValue run(const ExportedArguments& arguments) const;

 private:
  std::shared_ptr<torch::inductor::AOTIModelPackageLoader> loader_;
  CallForm form_;
  std::vector<ExportedValue> inputs_;
  std::vector<ExportedValue> outputs_;
};

}  // namespace torchrig::detail
