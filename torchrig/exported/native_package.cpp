#include "torchrig/exported/native_package.h"

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

namespace torchrig::detail {
namespace {

using PackageLoader = torch::inductor::AOTIModelPackageLoader;

std::shared_ptr<PackageLoader> load_package(const Pt2Archive& archive) {
  try {
    return std::make_shared<PackageLoader>(archive.zip().file()->anchored_path(), archive.name());
  } catch (const std::exception& error) {
    fail_on(archive.path(),
            "LibTorch cannot load this AOTInductor package: ", escape(reason(error)),
            ". Compile it for this machine and this version of PyTorch.");
  }
}

CallForm form_of(PackageLoader& loader, const Pt2Archive& archive) {
  const std::vector<std::string> specs = loader.get_call_spec();
  return archive.expecting_schema([&] {
    return CallForm(Structure::parse(specs.at(0), Json::object(), archive), {},
                    Structure::parse(specs.at(1), Json::object(), archive), archive);
  });
}

}  // namespace

NativePackage::NativePackage(const Pt2Archive& archive)
    : loader_(load_package(archive)), form_(form_of(*loader_, archive)) {
  for (const std::string& name : form_.input_names()) inputs_.push_back({name});
  for (const std::string& name : form_.output_names()) outputs_.push_back({name});
}

c10::IValue NativePackage::run(const ExportedArguments& arguments) const {
  std::vector<at::Tensor> tensors;
  // Numbers are compiled in.
  for (const c10::IValue& input : form_.flatten(arguments, inputs_)) {
    if (!input.isTensor()) continue;
    if (input.toTensor().requires_grad() && at::GradMode::is_enabled())
      fail(
          "An AOTInductor package gives no gradients. Call it in an Evaluation, or load the .pt2 "
          "from torch.export.save.");
    tensors.push_back(input.toTensor());
  }
  const std::vector<at::Tensor> results = loader_->run(tensors);
  if (results.size() != outputs_.size())
    fail("The AOTInductor package returned ", results.size(), " tensors, not ", outputs_.size(),
         '.');
  std::vector<c10::IValue> outputs(results.begin(), results.end());
  return arguments.flat ? c10::ivalue::Tuple::create(std::move(outputs)) : form_.build(outputs);
}

}  // namespace torchrig::detail
