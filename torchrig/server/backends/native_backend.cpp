// An AOTInductor package, whose weights and any state are in its code.

#include "torchrig/exported/exported.h"
#include "torchrig/server/backends/backend.h"

namespace torchrig::detail {
namespace {

class NativeBackend : public Backend {
 public:
  NativeBackend(const ProgramFile& file, at::Device device)
      : Backend(device), package_(load_exported(file.path, {.trust_native_code = true})) {}

  ModuleView module() const override { return package_; }
  std::vector<MethodFacts> prepare() override { return {}; }

 private:
  TensorsByName run(const BackendCall& call) override {
    FlatInputs flat;
    // Each is named by its place.
    flat.values.resize(call.inputs.size());
    for (const auto& [place, input] : call.inputs)
      flat.values.at(std::stoul(place)) = input.to(device_);
    return outputs_in(package_(std::move(flat)));
  }

  Exported package_;
};

}  // namespace

std::unique_ptr<Backend> load_native_backend(const ProgramFile& file, at::Device device) {
  return std::make_unique<NativeBackend>(file, device);
}

}  // namespace torchrig::detail
