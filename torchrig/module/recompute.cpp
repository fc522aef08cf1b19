#include "torchrig/module/recompute.h"

#include <mutex>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "torchrig/core/backward.h"
#include "torchrig/core/saved_tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/module/replay.h"

// Note [Recomputing]
// The first run builds its graph as always, but each tensor that a node saves is replaced by a
// number: its place in the order of saving. When backward first asks for one, the function runs
// again, and the tensors that it saves then fill all the places. The second graph is thrown away.
// So gradients flow through the first graph, and hooks, autograd::grad and DDP see nothing unusual.
namespace torchrig::detail {
namespace {

// What must be equal in both runs.
std::string describe_saved(const at::Tensor& tensor) {
  return tensor.is_nested() ? tensor.toString() : concat(tensor.toString(), tensor.sizes());
}

// How often a weight, or the weight behind a view, has been written to. None for other tensors.
std::optional<int64_t> weight_version(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  return base.requires_grad() && base.is_leaf() ? std::optional(tensor._version()) : std::nullopt;
}

// One call of recompute(). The nodes that it made keep it alive. After the first run, which has it
// to itself, the mutex guards it against backward passes on several threads. A recomputation can
// free nodes of the first graph, which then release their places on the same thread.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(const std::vector<at::Tensor>& inputs, RecomputeScope::Rerun rerun)
      : rerun_(std::move(rerun)) {
    inputs_.reserve(inputs.size());
    for (const at::Tensor& input : inputs) inputs_.emplace_back(input, /*is_output=*/false);
  }

  Replay& replay() { return replay_; }

  size_t add_place(const at::Tensor& tensor) {
    places_.push_back({describe_saved(tensor), weight_version(tensor)});
    return places_.size() - 1;
  }

  at::Tensor take(size_t index) {
    const std::scoped_lock lock(mutex_);
    if (!places_[index].value.defined()) fill_places();
    const Place& place = places_[index];
    if (place.value._version() != place.value_version) {
      fail("recompute(): the function changed a ", place.description,
           " in place after autograd had saved it. Use the out-of-place form of that operator.");
    }
    return place.value;
  }

  void release(size_t index) {
    const std::scoped_lock lock(mutex_);
    places_[index].is_needed = false;
    places_[index].value.reset();
  }

 private:
  struct Place {
    std::string description;
    std::optional<int64_t> weight_version;
    bool is_needed = true;
    at::Tensor value = {};
    int64_t value_version = 0;
  };

  // The hooks of the second run. They keep their tensor, for a function that itself takes
  // gradients.
  struct Capture : torch::autograd::SavedVariableHooks {
    explicit Capture(const std::function<void(const at::Tensor&)>& function) : note(function) {}
    void call_pack_hook(const at::Tensor& tensor) override {
      note(tensor);
      kept = tensor.tensor_data();
    }
    at::Tensor call_unpack_hook() override { return kept; }

    const std::function<void(const at::Tensor&)>& note;
    at::Tensor kept;
  };

  void fill_places();
  // Returns what is wrong, if anything is.
  std::string fill(Place& place, const at::Tensor& tensor) const;
  void empty_places();

  RecomputeScope::Rerun rerun_;
  std::vector<torch::autograd::SavedVariable> inputs_;
  Replay replay_;
  std::recursive_mutex mutex_;
  std::vector<Place> places_;
};

std::string Recomputation::fill(Place& place, const at::Tensor& tensor) const {
  if (const std::string found = describe_saved(tensor); found != place.description) {
    return concat("autograd saved a ", place.description, " in the first run, but a ", found,
                  " in the second. The function must do the same both times: pass what changes "
                  "as an input, and switch to eval() only after backward().");
  }
  const NoInterception hidden;
  const bool is_restored = replay_.restores(tensor);
  if (!is_restored && place.weight_version && tensor._version() != place.weight_version) {
    return concat("a weight (", place.description,
                  ") has changed since the forward pass. Call backward() before step().");
  }
  if (!place.is_needed) return {};
  place.value = is_restored ? tensor.tensor_data().clone() : tensor.tensor_data();
  place.value_version = place.value._version();
  return {};
}

void Recomputation::fill_places() {
  std::vector<at::Tensor> inputs;
  inputs.reserve(inputs_.size());
  for (const auto& input : inputs_) inputs.push_back(input.unpack());

  size_t filled = 0;
  std::string problem;
  const auto has_ended = [&] { return filled == places_.size() || !problem.empty(); };
  const std::function<void(const at::Tensor&)> note = [&](const at::Tensor& tensor) {
    if (!has_ended()) problem = fill(places_[filled++], tensor);
    // An operator saves its inputs before it computes, so this often spares a whole product.
    if (has_ended()) throw Error("recompute() has all that it needs, and ends the second run.");
  };
  try {
    replay_.run([&] {
      const torch::jit::GraphOptimizerEnabledGuard plain_graphs(false);
      const SavedTensorScope scope([&] { return std::make_unique<Capture>(note); });
      rerun_(inputs);
    });
  } catch (...) {
    // TorchScript replaces the exception's type, so the count tells what this is.
    if (!has_ended()) {
      empty_places();
      throw;
    }
  }
  if (!has_ended()) {
    problem = concat("autograd saved ", places_.size(), " tensors in the first run, but ", filled,
                     " in the second. The function must do the same both times.");
  }
  if (!problem.empty()) {
    empty_places();
    fail("recompute(): ", problem);
  }
  // A graph that is retained does not release its places.
  if (!is_in_backward()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      const std::scoped_lock lock(self->mutex_);
      self->empty_places();
    }
  });
}

void Recomputation::empty_places() {
  for (Place& place : places_) place.value.reset();
}

// The hooks of the first run: one saved tensor's place. See Note [Recomputing].
class DroppedTensor : public torch::autograd::SavedVariableHooks {
 public:
  explicit DroppedTensor(std::shared_ptr<Recomputation> owner) : owner_(std::move(owner)) {}
  ~DroppedTensor() override {
    if (index_) owner_->release(*index_);
  }

  void call_pack_hook(const at::Tensor& tensor) override { index_ = owner_->add_place(tensor); }
  at::Tensor call_unpack_hook() override { return owner_->take(index_.value_or(0)); }

 private:
  std::shared_ptr<Recomputation> owner_;
  std::optional<size_t> index_;
};

}  // namespace

// What is on, on the calling thread, during the first run.
struct RecomputeScope::State {
  explicit State(const std::shared_ptr<Recomputation>& made)
      : recomputation(made),
        writes(made->replay()),
        saves([made] { return std::make_unique<DroppedTensor>(made); }) {}

  std::shared_ptr<void> recomputation;
  InterceptScope writes;
  SavedTensorScope saves;
  // TorchScript would optimise between the runs, and then save other tensors.
  torch::jit::GraphOptimizerEnabledGuard plain_graphs{false};
};

RecomputeScope::RecomputeScope(const std::vector<at::Tensor>& inputs, Rerun rerun)
    : state_(std::make_unique<State>(std::make_shared<Recomputation>(inputs, std::move(rerun)))) {}

RecomputeScope::~RecomputeScope() = default;

}  // namespace torchrig::detail
