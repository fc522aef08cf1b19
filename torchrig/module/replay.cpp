#include "torchrig/module/replay.h"

#include <list>
#include <ranges>

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// The normalisations update their statistics without saying so in their schemas.
bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

at::Tensor exchange_state(at::Generator& generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  at::Tensor old = generator.get_state();
  generator.set_state(state);
  return old;
}

}  // namespace

Replay::Replay() {
  const NoInterception hidden;
  PrivateRandom* scope = PrivateRandom::current();
  if (scope == nullptr) {
    process_random_ = get_random_state();
    return;
  }
  // Other threads are drawing from the process's generators for the CPU, so those are left alone.
  private_random_ = scope->state().clone();
  for (const at::Generator& generator : default_generators()) {
    if (!generator.device().is_cpu()) note_draw(generator);
  }
}

void Replay::intercept(OperatorCall& call) {
  const auto& formals = call.schema().arguments();
  const auto values = call.arguments();
  for (size_t i = 0; i < formals.size(); ++i) {
    if (values[i].isGenerator()) note_draw(values[i].toGenerator());
    if (is_written(formals[i]) && !call.op().hasTag(at::Tag::inplace_view)) note_write(values[i]);
  }
  call.proceed();
  for (const c10::IValue& result : call.results()) {
    if (!result.isTensor()) continue;
    const at::Tensor& tensor = result.toTensor();
    if (!tensor.has_storage() || tensor.use_count() > 1 || tensor.storage().use_count() > 1)
      continue;
    made_.emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl());
  }
}

void Replay::note_draw(at::Generator generator) {
  if (std::ranges::find(draws_, generator, &Draw::generator) != draws_.end()) return;
  const std::scoped_lock lock(generator.mutex());
  draws_.push_back({generator, generator.get_state()});
}

void Replay::note_write(const c10::IValue& value) {
  if (value.isTensorList()) {
    for (const c10::IValue& item : value.toListRef()) note_write(item);
  }
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_inference()) return;
  if (tensor.requires_grad() && !tensor.is_leaf()) return;  // An activation.
  if (made_.contains(tensor.storage().unsafeGetStorageImpl())) return;
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) return;
  if (!writes_.empty() && same_elements(writes_.back().target, tensor)) return;
  const at::Tensor target = tensor.tensor_data();
  writes_.push_back({target, target.clone()});
}

bool Replay::restores(const at::Tensor& tensor) const {
  return std::ranges::any_of(
      writes_, [&](const Write& write) { return on_one_storage(write.target, tensor); });
}

void Replay::run_with_first_draws(const std::function<void()>& function) {
  std::optional<PreserveRandomState> present;
  std::optional<PrivateRandom> own;
  if (process_random_) {
    present.emplace();
    set_random_state(*process_random_);
  }
  if (private_random_) own.emplace(private_random_->clone());
  std::vector<Draw> now;
  const AtExit restore([&] {
    for (Draw& draw : now) exchange_state(draw.generator, draw.before);
  });
  for (Draw& draw : draws_)
    now.push_back({draw.generator, exchange_state(draw.generator, draw.before)});
  function();
}

void Replay::run(const std::function<void()>& function) {
  struct Present {
    at::Tensor target;
    at::Tensor values;
    int64_t version;
  };
  std::vector<Present> present;
  const AtExit restore([&] {
    const NoInterception hidden;
    for (const Present& p : present) p.target.copy_(p.values);
    // Other graphs may have saved these tensors, whose values are now what they saved.
    for (const Present& p : present) {
      c10::VariableVersion counter = p.target.unsafeGetTensorImpl()->version_counter();
      counter.set_version(p.version);
    }
  });
  {
    const NoInterception hidden;
    for (const Write& w : writes_)
      present.push_back({w.target, w.target.clone(), w.target._version()});
    // Where writes overlap, the earliest has the oldest values.
    for (const Write& w : writes_ | std::views::reverse) w.target.copy_(w.before);
  }

  const AtExit restore_autocast(
      [outer = AutocastState::of_this_thread()] { outer.apply_to_this_thread(); });
  // Nobody would empty a cache of casts that was filled here.
  AutocastState{autocast_.settings, false}.apply_to_this_thread();
  const at::AutoGradMode with_grad(true);

  std::list<InterceptScope> scopes;
  const AtExit innermost_first([&] {
    while (!scopes.empty()) scopes.pop_back();
  });
  for (const auto& interceptor : interceptors_) scopes.emplace_back(*interceptor);
  run_with_first_draws(function);
}

}  // namespace torchrig::detail
