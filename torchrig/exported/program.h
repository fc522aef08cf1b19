#pragma once

#include "torchrig/exported/compiled_program.h"
#include "torchrig/exported/draft.h"
#include "torchrig/exported/folded_constants.h"
#include "torchrig/exported/input_layout.h"
#include "torchrig/variants/weight_uses.h"

namespace torchrig::detail {

/// The names of the passes, in their order.
inline constexpr auto kPassNames = std::to_array<std::string_view>(
    {"remove_identities", "relax_views", "eliminate_dead_code", "fold_constants"});

/// What a program does with its layers in given modes. Weights are named by their places in the
/// model.
struct ProgramFacts {
  std::vector<size_t> written;
  /// Empty if requests may be joined along the first dimension of all inputs.
  std::string why_rows_may_mix;
  /// Whether most of its linear layers can leave out the padding. See Note [Real tokens].
  bool skips_padding = false;
};

/// A graph that is ready to run. It never changes, and is given the weights and the state at each
/// call, so any threads may use it at once.
class Program {
 public:
  /// `weights` has for each of the draft's payloads its place in the model, or nothing for a
  /// constant that the program is to keep.
  Program(Draft draft, const std::vector<std::optional<size_t>>& weights,
          std::shared_ptr<const Layers> layers, const std::vector<std::string>& disabled_passes);

  const CallForm& form() const { return interface_->form; }
  const Signature& signature() const { return interface_->signature; }
  const FoldedConstants& constants() const { return *constants_; }
  /// The places of the weights that run() takes.
  const std::vector<size_t>& weights() const { return weights_; }

  /// Those that it reads in any mode, by their first use.
  std::vector<size_t> weight_order() const;

  std::vector<size_t> written(const std::vector<bool>& is_training) const;
  ProgramFacts facts(const std::vector<bool>& is_training) const;
  /// For each of weights().
  std::vector<WeightUse> weight_uses(const std::vector<bool>& is_training) const;
  std::string text() const;
  std::string compiled_text(const std::vector<bool>& is_training) const;
  /// For each of weights(), as in quantization.h.
  std::vector<std::optional<int64_t>> depth_dimensions() const;

  bool runs_any(const std::vector<bool>& layers) const;
  /// The same program, with just these layers recomputed in backward.
  Program recomputing(const std::vector<bool>& layers) const;

  /// Gives the caller's flat inputs the strides of the examples, where that matters. Throws for one
  /// that has others, and is written to.
  void arrange(std::vector<c10::IValue>& inputs) const;

  /// `inputs` are the weights, and then the caller's flat inputs. Returns the flat outputs. With
  /// `may_compile`, which says that the weights have their exported dtypes, a call may run
  /// on fused operators. `changes` may be null.
  std::vector<c10::IValue> run(std::vector<c10::IValue> inputs, c10::Device device,
                               std::vector<bool> is_training, bool may_compile,
                               std::shared_ptr<const Changes> changes) const;

 private:
  struct StridedInput {
    size_t place;
    InputLayout layout;
    bool is_written;
  };

  /// Those for the latest few sets of modes.
  struct Compilations {
    std::vector<std::string> disabled_passes;
    std::mutex mutex = {};
    std::vector<std::shared_ptr<const CompiledProgram>> all = {};
  };

  /// The graph with the fusions of training, which is made at its first use.
  struct ForTraining {
    std::vector<bool> recomputed;
    std::once_flag once = {};
    std::shared_ptr<const Graph> graph = {};
  };

  std::shared_ptr<const Graph> finished(Graph graph, const std::vector<bool>& recomputed) const;
  const std::shared_ptr<const Graph>& graph_for_training() const;
  Graph in_modes(const std::vector<bool>& is_training) const;
  std::vector<size_t> written_in(const Graph& graph) const;
  std::vector<ValueId> batch_of(const Graph& graph) const;
  void find_strided_inputs();
  std::shared_ptr<const CompiledProgram> compiled(const std::vector<bool>& is_training) const;

  std::shared_ptr<const ProgramInterface> interface_;
  std::shared_ptr<const Layers> layers_;
  std::vector<size_t> weights_;
  std::shared_ptr<const Values> values_;
  std::shared_ptr<const FoldedConstants> constants_;
  /// As the analyses see it, after all passes, and with its recomputation. Each takes the weights,
  /// the inputs and the folded constants.
  std::shared_ptr<const Graph> analysed_;
  std::shared_ptr<const Graph> plain_;
  std::shared_ptr<const Graph> graph_;
  std::vector<StridedInput> strided_inputs_;
  std::shared_ptr<Compilations> compilations_;
  std::shared_ptr<ForTraining> for_training_;
};

}  // namespace torchrig::detail
