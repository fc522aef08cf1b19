#pragma once

#include "torchrig/exported/call_form.h"
#include "torchrig/exported/input_layout.h"
#include "torchrig/exported/native_inputs.h"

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

  /// Flat inputs may leave out the numbers that are compiled in.
  c10::IValue run(const ExportedArguments& arguments) const;

 private:
  std::vector<at::Tensor> checked(const std::vector<c10::IValue>& leaves) const;

  NativeInputs taken_;
  std::vector<InputLayout> layouts_;
  Signature signature_;
  std::shared_ptr<torch::inductor::AOTIModelPackageLoader> loader_;
  CallForm form_;
  std::vector<ExportedValue> inputs_;
  std::vector<ExportedValue> outputs_;
};

}  // namespace torchrig::detail
