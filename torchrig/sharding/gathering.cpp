#include "torchrig/sharding/gathering.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/backward.h"
#include "torchrig/core/node_scopes.h"
#include "torchrig/core/saved_tensors.h"
#include "torchrig/parallel/join.h"

namespace torchrig::detail {
namespace {

using Use = ShardedModel::Use;

thread_local Gathering* open_gathering = nullptr;
// What such an operator saves is no weight, and needs no hook.
thread_local bool is_in_operator_without_weights = false;

// Holds a saved weight when its node runs. It cannot know beforehand what it will be given, so it
// also keeps other tensors, as autograd would have.
class SavedWeight : public torch::autograd::SavedVariableHooks {
 public:
  explicit SavedWeight(SavedTensorHooks inner) : inner_(std::move(inner)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    use_ = ShardedModel::find(tensor);
    if (inner_) return inner_->call_pack_hook(tensor);
    kept_ = tensor.tensor_data();
    version_ = kept_._version();
  }

  at::Tensor call_unpack_hook() override {
    at::Tensor tensor = inner_ ? inner_->call_unpack_hook() : kept_;
    if (!inner_ && kept_._version() != version_) {
      if (use_) {
        fail(quote(use_.weight().share->name()),
             " has changed since the forward pass. Call backward() before step().");
      }
      fail("A ", kept_.toString(),
           " that backward needs has been modified by an inplace operation ",
           "since the forward pass. Use the out-of-place form of that operator.");
    }
    if (use_ && is_in_backward()) use_.model->scheduler().hold_for_node(use_);
    return tensor;
  }

 private:
  SavedTensorHooks inner_;
  Use use_;
  at::Tensor kept_;
  int64_t version_ = 0;
};

// In backward, tensors are saved by recomputations, and for a gradient's own graph.
SavedTensorHooks watch_for_weights(SavedTensorHooks inner) {
  if (is_in_operator_without_weights || !(open_gathering != nullptr || is_in_backward()))
    return inner;
  return std::make_unique<SavedWeight>(std::move(inner));
}

void proceed_noting(OperatorCall& call, bool is_without_weights) {
  const AtExit restore([outer = std::exchange(is_in_operator_without_weights, is_without_weights)] {
    is_in_operator_without_weights = outer;
  });
  call.proceed();
}

std::vector<Use> weights_among(const OperatorCall& call) {
  std::vector<Use> uses;
  for (const c10::IValue& value : call.arguments()) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (Use use = item.isTensor() ? ShardedModel::find(item.toTensor()) : Use())
        uses.push_back(std::move(use));
    }
  }
  return uses;
}

bool reads_no_values(const OperatorCall& call) {
  static const std::unordered_set<std::string> views{
      "aten::t",      "aten::transpose", "aten::permute",   "aten::view",    "aten::expand",
      "aten::select", "aten::slice",     "aten::unsqueeze", "aten::squeeze", "aten::detach",
      "aten::split",  "aten::chunk",     "aten::unbind",    "aten::alias",   "aten::numpy_T"};
  return views.contains(call.schema().name());
}

void refuse_writes_to_weights(const OperatorCall& call) {
  for (const at::Tensor& written : tensors_written_by(call)) {
    if (const auto share = Share::unless_gathered(written))
      fail(call.schema().name(), " would write to a weight. ", share->refusal_of_writes());
  }
}

Form form_of(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return Form::kBFloat16;
  return dtype == at::kHalf ? Form::kHalf : Form::kStored;
}

Form form_of_autocast(at::DeviceType device) {
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)
             ? form_of(at::autocast::get_autocast_dtype(device))
             : Form::kStored;
}

}  // namespace

// Sees what autocast's kernel calls: its casts, and then the operator again.
class Gathering::WithinAutocast : public Interceptor {
 public:
  explicit WithinAutocast(Gathering& outer) : outer_(outer) {}

  void intercept(OperatorCall& call) override {
    static const auto cast = c10::Dispatcher::singleton().findSchemaOrThrow("aten::to", "dtype");
    const std::vector<Use> uses = weights_among(call);
    if (call.op() == cast && uses.size() == 1) {
      const Use& use = uses[0];
      const at::Tensor weight = call.arguments()[0].toTensor();
      const Form form = form_of(call.arguments()[1].toScalarType());
      if (form != Form::kStored && weight.scalar_type() == at::kFloat &&
          use.weight().has_narrow_forms() && !use.weight().share->is_gathered())
        return call.finish(use.model->twin_of(use, weight, form));
    }
    outer_.hold_and_proceed(call, uses);
  }

 private:
  Gathering& outer_;
};

void Gathering::intercept(OperatorCall& call) {
  const std::vector<Use> uses = weights_among(call);
  if (uses.empty() || reads_no_values(call)) return proceed_noting(call, true);
  refuse_writes_to_weights(call);
  const at::DeviceType device = uses[0].model->device.type();
  const Form form = form_of_autocast(device);
  for (const Use& use : uses) {
    use.model->usual_form = form;
    if (!use.weight().share->is_gathered() && !is_in_backward()) begin_using(use.model);
  }
  // This may be the forward function of a node that will run it again.
  if (phase_ == Phase::kForward && !at::GradMode::is_enabled() && open_gathering != nullptr)
    scope_nodes_since(first_node_, uses[0].model,
                      [] { return std::make_shared<GatheringScope>(); });
  if (form != Form::kStored &&
      call.op().hasKernelForDispatchKey(
          at::autocast::get_autocast_dispatch_key_from_device_type(device))) {
    WithinAutocast watcher(*this);
    return call.proceed_watched_by(watcher);
  }
  hold_and_proceed(call, uses);
}

void Gathering::hold_and_proceed(OperatorCall& call, const std::vector<Use>& uses) {
  std::list<TransferScheduler::Hold> holds;
  for (const Use& use : uses) holds.emplace_back(use, phase_);
  proceed_noting(call, uses.empty());
}

void Gathering::begin_using(const std::shared_ptr<ShardedModel>& model) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(used_, model) > 0) return;
  if (Joining::on(*model->holders->all()) != nullptr) {
    fail(
        "A fully sharded model cannot run in join(). Give all ranks the same number of batches, as "
        "make_loader() does.");
  }
  model->scheduler().begin_call(phase_);
  used_.push_back(model);
}

void Gathering::finish() {
  for (const auto& model : used_) model->scheduler().end_call();
  used_.clear();
}

void Gathering::abandon() noexcept {
  for (const auto& model : std::exchange(used_, {})) model->scheduler().abandon_call();
}

Gathering* GatheringScope::current() {
  return open_gathering;
}

GatheringScope::GatheringScope() {
  if (open_gathering != nullptr) return;
  wrap_saved_tensor_hooks(&watch_for_weights);
  gathering_ = std::make_shared<Gathering>();
  scope_.emplace(*gathering_);
  open_gathering = gathering_.get();
}

GatheringScope::~GatheringScope() {
  if (!gathering_) return;
  open_gathering = nullptr;
  gathering_->abandon();
}

void GatheringScope::finish() {
  if (gathering_) gathering_->finish();
}

}  // namespace torchrig::detail
