#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/pimpl.h>

#include "torchrig/exported/values.h"
#include "torchrig/module/described_layer.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct ExportedOptions {
  /// If not, the state dict's tensors are on the meta device, until load() or a pool fills them.
  bool load_weights = true;
  /// Which one, if the file has several.
  std::string program = {};
  /// Whether an AOTInductor package may be loaded. That runs the code in it.
  bool trust_native_code = false;
};

class ExportedImpl;

namespace detail {
/// The tensors that a program's calls on that device share, beside its parameters and buffers.
std::vector<at::Tensor> constants_of(const ExportedImpl& program, at::Device device);
}  // namespace detail

/// A program from Python's torch.export, with the submodules, parameters and buffers that the model
/// had there. Only the whole can be called. Any threads may call it at once, though not during
/// recompute() or parametrize().
class ExportedImpl : public detail::DescribedLayer {
 public:
  explicit ExportedImpl(const std::filesystem::path& path, const ExportedOptions& options = {});
  ~ExportedImpl() override;

  /// Takes tensors, numbers and nests of them in the order of the export, and any of them by name.
  /// A vector of IValue or of Named stands for its items. The result nests as Python's does, and a
  /// Hugging Face output is a dict.
  template <typename... Args>
  c10::IValue forward(Args&&... args) {
    detail::ExportedArguments arguments;
    (arguments.add(std::forward<Args>(args)), ...);
    return call(arguments);
  }

  /// One for each tensor or number, in order.
  const std::vector<ExportedValue>& inputs() const;
  const std::vector<ExportedValue>& outputs() const;
  /// Both, a line each.
  std::string signature() const;

  /// Each once, as in Python. LibTorch's own method lists a tied one twice, so it would get two
  /// steps.
  std::vector<at::Tensor> parameters(bool recurse = true) const;

  /// By Python's dotted name. Its mode can be set, and parameters can be registered in it.
  torch::nn::Module& submodule(const std::string& name);

  /// From now on, the activations of these submodules are dropped, and made again in backward. A
  /// name may use `*`, and that of a ModuleList stands for each of its items.
  void recompute(const std::string& name);

  /// From now on, the program computes with `function(weight)` in place of the weight of that name,
  /// and of those tied to it. An empty function ends that.
  void parametrize(const std::string& name, std::function<at::Tensor(const at::Tensor&)> function);

  /// Writes a .pt2 that torch.export.load opens: the program as it was loaded, with the weights
  /// that it now computes with, in their exported dtypes. If it is fully sharded, all its ranks
  /// call this.
  void save_program(const std::filesystem::path& path) const;

 private:
  friend std::vector<at::Tensor> detail::constants_of(const ExportedImpl& program,
                                                      at::Device device);
  struct State;
  explicit ExportedImpl(std::unique_ptr<State> state);
  c10::IValue call(const detail::ExportedArguments& arguments) const;

  std::unique_ptr<State> state_;
};

/// The holder. That of TORCH_MODULE cannot call a forward() that is a template.
class Exported : public torch::nn::ModuleHolder<ExportedImpl> {
 public:
  using Impl = ExportedImpl;
  using ModuleHolder::ModuleHolder;

  template <typename... Args>
  c10::IValue operator()(Args&&... args) const {
    return ptr()->forward(std::forward<Args>(args)...);
  }
};

/// Opens a file from torch.export.save. That executes nothing, but run only a program that you
/// trust.
Exported load_exported(const std::filesystem::path& path, const ExportedOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
