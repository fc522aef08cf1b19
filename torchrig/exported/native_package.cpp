#include "torchrig/exported/native_package.h"

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "torchrig/core/private_access.h"

namespace torchrig::detail {

template struct Expose<struct FolderOfLoader, &torch::inductor::AOTIModelPackageLoader::temp_dir_>;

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
    : taken_(archive),
      signature_(taken_.tensors),
      loader_(load_package(archive)),
      form_(form_of(*loader_, archive)) {
  // LibTorch removes its unpacked copy only in a destructor, which a killed process never runs. A
  // GPU's kernels are read from there at their first use.
  if (taken_.device == at::kCPU) {
    const std::string folder =
        std::exchange((*loader_).*member_of(MemberTag<FolderOfLoader>()), {});
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }
  // The package does not say which of the inputs are the numbers.
  const std::vector<std::string> names = form_.input_names();
  for (size_t i = 0; auto& [name, type, fixed] : taken_.tensors.inputs) {
    name = names.size() == taken_.tensors.inputs.size() ? names[i] : concat("tensor ", i);
    layouts_.emplace_back(type);
    ++i;
  }
  signature_ = Signature(taken_.tensors);
  for (const std::string& name : names) inputs_.push_back({name});
  if (names.size() == layouts_.size()) inputs_ = signature_.inputs();
  for (const std::string& name : form_.output_names()) outputs_.push_back({name});
}

// Gives what the native code takes.
std::vector<at::Tensor> NativePackage::checked(const std::vector<c10::IValue>& leaves) const {
  std::vector<c10::IValue> tensors;
  std::ranges::copy_if(leaves, std::back_inserter(tensors), &c10::IValue::isTensor);
  const auto numbers = std::ranges::count_if(leaves, &c10::IValue::isScalar);
  const bool takes_numbers = taken_.count > layouts_.size();
  if (tensors.size() != layouts_.size() ||
      (takes_numbers && tensors.size() + numbers != taken_.count))
    fail("The AOTInductor package takes ", layouts_.size(), " tensors and ",
         taken_.count - layouts_.size(), " numbers that may vary, but was given ", tensors.size(),
         " and ", numbers,
         ". Give it the inputs of its export, in which either all numbers are fixed or none.");
  signature_.check(tensors, [](at::ScalarType /*dtype*/) { return false; });
  std::vector<at::Tensor> taken;
  for (size_t i = 0; const c10::IValue& leaf : leaves) {
    if (leaf.isScalar() && takes_numbers)
      taken.push_back(at::scalar_tensor(leaf.toScalar(), leaf.toScalar().type()));
    if (!leaf.isTensor()) continue;
    const at::Tensor& tensor = leaf.toTensor();
    const std::string& name = signature_.inputs()[i].name;
    const InputLayout& layout = layouts_[i++];
    if (tensor.requires_grad() && at::GradMode::is_enabled())
      fail(
          "An AOTInductor package gives no gradients. Call it in an Evaluation, or load the .pt2 "
          "from torch.export.save.");
    if (tensor.device().type() != taken_.device || tensor.layout() != at::kStrided)
      fail("The input ", quote(name), " is ", tensor.layout(), " and on ", tensor.device(),
           ", but the AOTInductor package was compiled for strided tensors on ", taken_.device,
           '.');
    if (!layout.is_dense() && !layout.has_its_strides(tensor))
      fail("The AOTInductor package needs the gaps that the example of ", quote(name),
           " had. Compile it with a contiguous() one.");
    taken.push_back((layout.has_its_strides(tensor) ? tensor : layout.arranged(tensor))
                        .resolve_conj()
                        .resolve_neg());
  }
  return taken;
}

c10::IValue NativePackage::run(const ExportedArguments& arguments) const {
  const std::vector<c10::IValue> leaves =
      arguments.flat ? arguments.flat->values : form_.flatten(arguments, inputs_);
  const std::vector<at::Tensor> taken = checked(leaves);
  if (arguments.flat && arguments.flat->only_checks) return {};
  const std::vector<at::Tensor> results = loader_->run(taken);
  for (auto next = taken.begin(); const c10::IValue& leaf : leaves) {
    if (!leaf.isTensor() && !(leaf.isScalar() && taken.size() > layouts_.size())) continue;
    const at::Tensor& used = *next++;
    if (leaf.isTensor() && !used.is_same(leaf.toTensor()) &&
        !used.allclose(leaf.toTensor(), 0, 0, /*equal_nan=*/true))
      fail(
          "The AOTInductor package writes to an input that has other strides than its example had. "
          "Give it the example's layout, as contiguous() may.");
  }
  if (results.size() != outputs_.size())
    fail("The AOTInductor package returned ", results.size(), " tensors, not ", outputs_.size(),
         '.');
  std::vector<c10::IValue> outputs(results.begin(), results.end());
  return arguments.flat ? c10::ivalue::Tuple::create(std::move(outputs)) : form_.build(outputs);
}

}  // namespace torchrig::detail
