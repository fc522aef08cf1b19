#pragma once

#include "torchrig/exported/structure.h"
#include "torchrig/exported/values.h"

namespace torchrig::detail {

/// The way from a call's arguments to a program's flat inputs, and from its flat outputs back.
class CallForm {
 public:
  /// `given` is Python's (args, kwargs). `names` has those of the args, if they are known.
  CallForm(const Structure& given, const std::vector<std::string>& names, Structure returned,
           const Pt2Archive& archive);

  std::vector<std::string> input_names() const;
  std::vector<std::string> output_names() const;

  /// `inputs` has one for each flat input, and supplies those that are fixed and left out.
  std::vector<c10::IValue> flatten(const ExportedArguments& arguments,
                                   const std::vector<ExportedValue>& inputs) const;
  c10::IValue build(std::span<c10::IValue> outputs) const { return returned_.build(outputs); }

 private:
  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... parts) const;

  std::vector<std::string> names_;
  std::vector<Structure> parameters_;
  Structure returned_;
};

}  // namespace torchrig::detail
