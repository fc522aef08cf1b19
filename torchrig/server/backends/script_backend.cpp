// A TorchScript module, whose writes to tensors show only in a call.

#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include "torchrig/pool/script_state.h"
#include "torchrig/server/backends/script_arguments.h"
#include "torchrig/server/backends/script_sequence.h"
#include "torchrig/server/backends/script_writes.h"

namespace torchrig::detail {
namespace {

torch::jit::Module load_script(const std::filesystem::path& path, at::Device device) try {
  return torch::jit::load(path, device);
} catch (const std::exception& error) {
  if (kind_of(error) == Error::Kind::System) throw;
  static_cast<void>(InputFile(path));  // Throws if it is the system that keeps the file from us.
  fail_on(path,
          "it is not a whole TorchScript module, and weights alone cannot be served. Export the "
          "model with torch.export.save. LibTorch says: ",
          escape(reason(error).substr(0, 300)));
}

class ScriptBackend : public Backend {
 public:
  ScriptBackend(const ProgramFile& file, at::Device device)
      : Backend(device), script_(load_script(file.path, device)) {}

  ModuleView module() const override { return script_; }

  std::vector<MethodFacts> prepare() override {
    tree_.emplace(script_);
    watch_ = WriteWatch(persistent_tensors(*tree_));
    std::vector<MethodFacts> all;
    for (const torch::jit::Method& method : script_.get_methods()) {
      if (method.name().starts_with('_')) continue;
      all.push_back(facts_of_script(method.function().getSchema()));
      all.back().is_main = method.name() == "forward";
      all.back().writes = changes_attributes(script_, method.name());
    }
    return all;
  }

  void check(const std::string& method, const TensorsByName& inputs) const override {
    script_arguments(script_.get_method(method).function().getSchema(), inputs, at::kCPU);
  }

 private:
  TensorsByName run(const BackendCall& call) override {
    const torch::jit::GraphOptimizerEnabledGuard plain_graphs(false);
    const torch::jit::Method method = script_.get_method(call.method);
    std::optional<ScriptSequence> sequence;
    if (call.own_state != nullptr && tree_) sequence.emplace(*tree_, *call.own_state);
    TensorsByName outputs = watch_.run(
        [&] {
          return outputs_in(
              method(script_arguments(method.function().getSchema(), call.inputs, device_)));
        },
        call.before_write);
    if (sequence) *call.own_state = sequence->save();
    return outputs;
  }

  torch::jit::Module script_;
  std::optional<ModuleTree> tree_;
  WriteWatch watch_;
};

}  // namespace

std::unique_ptr<Backend> load_script_backend(const ProgramFile& file, at::Device device) {
  return std::make_unique<ScriptBackend>(file, device);
}

}  // namespace torchrig::detail
