#pragma once

#include <atomic>
#include <mutex>

#include "torchrig/core/scope.h"
#include "torchrig/exported/interpreter.h"
#include "torchrig/exported/modes.h"
#include "torchrig/io/pt2_archive.h"

namespace torchrig::detail {

/// An exported graph, ready to run. It has its constants, and is given the weights at each call.
/// Any threads may call run() at once, but not during recompute().
class Program : Immovable {
 public:
  /// A parameter or a buffer.
  struct Weight {
    Pt2Archive::Payload payload;
    uint32_t layer;
    std::string key;
    bool is_parameter;
  };

  Program(const Json& program, const Pt2Archive& archive);

  const Layers& layers() const { return *layers_; }
  const std::vector<Weight>& weights() const { return weights_; }

  /// Adds to the layers that are recomputed in backward. False if the graph runs none of these.
  bool recompute(const std::vector<bool>& chosen);

  /// What its calls on that device compute with, under this thread's autocast.
  const std::vector<c10::IValue>& constants_for(c10::Device device) const;

  /// `inputs` are the weights, and then the caller's flat inputs. Returns the flat outputs.
  std::vector<c10::IValue> run(std::vector<c10::IValue> inputs, c10::Device device,
                               std::vector<bool> is_training) const;

 private:
  using Payloads = std::map<std::string, Pt2Archive::Payload>;
  /// Where constants are, and the dtype of autocast as they were folded.
  using ConstantsKey = std::tuple<c10::DeviceType, c10::DeviceIndex, at::ScalarType>;

  std::vector<ValueId> bind_inputs(const Json& specs, const Pt2Archive& archive);
  void add_weight(Pt2Archive::Payload payload, bool is_parameter, const Pt2Archive& archive);
  void bind_outputs(const Json& specs, const std::map<std::string, ValueId>& inputs,
                    const Pt2Archive& archive);
  void describe_layers();
  void find_ties_without_values();
  void warn_of_fixed_modes(const std::vector<bool>& is_training) const;

  std::shared_ptr<Layers> layers_;
  std::vector<Weight> weights_;
  Values values_;
  std::vector<at::Tensor> constants_;
  std::shared_ptr<const Graph> folded_;
  /// As it was loaded, and as it is run.
  Graph plain_;
  std::shared_ptr<const Graph> graph_;
  std::vector<bool> recomputed_;
  std::vector<FixedMode> fixed_modes_;
  /// For eval mode, and for training mode.
  mutable std::array<std::atomic<bool>, 2> has_warned_{};
  mutable std::mutex mutex_;
  mutable std::map<ConstantsKey, std::vector<c10::IValue>> placed_;
};

}  // namespace torchrig::detail
