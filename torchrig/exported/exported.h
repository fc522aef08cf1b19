#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/pimpl.h>

#include "torchrig/exported/lora.h"
#include "torchrig/exported/values.h"
#include "torchrig/module/described_layer.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct ExportedOptions {
  /// If not, the state dict's tensors are on the meta device, until load() or a pool fills them.
  bool load_weights = true;
  /// If the file has several, the only one to load.
  std::string program = {};
  /// Whether an AOTInductor package may be loaded. That runs the code in it.
  bool trust_native_code = false;
  /// The next three say what a file that is not from torchrig.export() cannot. Whether the gradient
  /// of a torch.autograd.Function is that of the operators in its forward().
  bool use_graph_gradients = false;
  /// Whether the random draws and the updates of buffers that eval() cannot stop are meant to go
  /// on.
  bool same_in_eval = false;
  /// Whether equal weights of several programs were one tensor, and so may be trained as one.
  bool equal_weights_are_one = false;
  /// For finding a fault in one. The results are the same without them, but for rounding.
  std::vector<std::string> disabled_passes = {};
};

class Exported;
class ExportedImpl;

namespace detail {

/// What a method does with the layers in their present modes.
struct ExportedFacts {
  /// All that outlives a call, beside the parameters and the buffers.
  std::vector<at::Tensor> constants;
  /// The parameters, buffers and constants that it may write to.
  std::vector<at::Tensor> written;
  /// Empty if each row of the outputs is proved to come from the same row of the inputs alone.
  std::string why_rows_may_mix;
  /// Whether padding costs it little, when the lengths of its rows are known.
  bool skips_padding = false;
};

/// For calls on that device, or on the meta device without the constants. Throws for native code,
/// and where a call would for the modes.
ExportedFacts facts_of(const ExportedImpl& module, at::Device device,
                       const std::string& method = "forward");

struct StatedWeights;
/// For the layers' present modes. A method that does not run in those is left out.
StatedWeights stated_weights_of(const ExportedImpl& module);

/// The names of the weights in the order of their first use, by forward() and then the other
/// methods. Empty for native code.
std::vector<std::string> weight_order_of(const ExportedImpl& module);

}  // namespace detail

/// One method of an exported module, which it keeps alive.
class ExportedMethod {
 public:
  /// As ExportedImpl::forward().
  template <typename... Args>
  c10::IValue operator()(Args&&... args) const {
    detail::ExportedArguments arguments;
    (arguments.add(std::forward<Args>(args)), ...);
    return call(arguments);
  }

  /// These are for the module's present modes.
  const std::vector<ExportedValue>& inputs() const;
  const std::vector<ExportedValue>& outputs() const;
  std::string signature() const;
  /// As text for people, with each value's dtype and sizes. That of a frozen module is the compiled
  /// one.
  std::string graph() const;

 private:
  friend class ExportedImpl;
  ExportedMethod(const ExportedImpl& module, size_t index) : module_(&module), index_(index) {}
  c10::IValue call(const detail::ExportedArguments& arguments) const;

  const ExportedImpl* module_;
  size_t index_;
  std::shared_ptr<const void> owner_;
  bool needs_wrapper_ = false;
};

/// A program from Python's torch.export, with the submodules, parameters and buffers that the model
/// had there. Only its methods can be called. Any threads may call them at once, though not during
/// freeze(), recompute(), parametrize(), a merge, or the adding or loading of an adapter.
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

  /// Any program in the file, by its name. All have the same weights and buffers.
  ExportedMethod method(const std::string& name) const;
  std::vector<std::string> method_names() const;

  /// Those of forward(): one for each tensor or number, in order.
  const std::vector<ExportedValue>& inputs() const;
  const std::vector<ExportedValue>& outputs() const;
  /// Both, a line each.
  std::string signature() const;

  /// Each once, as in Python. LibTorch's own method lists a tied one twice, so it would get two
  /// steps.
  std::vector<at::Tensor> parameters(bool recurse = true) const;

  /// By Python's dotted name. Its mode can be set, and parameters can be registered in it.
  torch::nn::Module& submodule(const std::string& name);

  /// For good, puts it in eval mode, takes its gradients away, and makes a write to a weight an
  /// error. Buffers that its methods write to stay as they are. Returns the same module.
  Exported freeze();
  bool is_frozen() const;

  /// From now on, the activations of these submodules are dropped, and made again in backward. A
  /// name may use `*`, and that of a ModuleList stands for each of its items.
  void recompute(const std::string& name);

  /// From now on, the program computes with `function(weight)` in place of the weight of that name,
  /// and of those tied to it. An empty function ends that.
  void parametrize(const std::string& name, std::function<at::Tensor(const at::Tensor&)> function);

  /// Gives each parametrized weight its function's value for good, ends the functions, and takes
  /// the parameters that were registered for them out of the module.
  void merge_parametrizations();

  /// Adds a LoRA adapter with peft's first values and names, and freezes all other parameters.
  /// Until it is trained, the results stay as they were.
  void add_lora(const LoraOptions& options);
  /// The same with an adapter that peft or save_lora() wrote. If the module has one for the same
  /// layers, that gets the values.
  void load_lora(const std::filesystem::path& folder, const VariantOptions& options = {});
  /// Writes the adapter, and any other parameter that is trainable, as a folder that peft loads and
  /// that is a variant to a pool or a server. `base` is the server's name for this program, by
  /// default that of its file. If it is fully sharded, all its ranks call this.
  void save_lora(const std::filesystem::path& folder, const std::string& base = {}) const;

  /// Writes a .pt2 that torch.export.load opens, or a folder if one was loaded: the programs as
  /// they were loaded, with the weights that they now compute with, in their exported dtypes. If it
  /// is fully sharded, all its ranks call this.
  void save_program(const std::filesystem::path& path) const;

 private:
  friend class ExportedMethod;
  friend detail::ExportedFacts detail::facts_of(const ExportedImpl& module, at::Device device,
                                                const std::string& method);
  friend detail::StatedWeights detail::stated_weights_of(const ExportedImpl& module);
  friend std::vector<std::string> detail::weight_order_of(const ExportedImpl& module);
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

/// Opens a file from torchrig.export or torch.export.save, or a folder of one model's programs.
/// That executes nothing, but run only a program that you trust.
Exported load_exported(const std::filesystem::path& path, const ExportedOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
