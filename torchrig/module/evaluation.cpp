#include "torchrig/module/evaluation.h"

#include <mutex>
#include <thread>
#include <unordered_map>

#include "torchrig/core/private_access.h"
#include "torchrig/module/described_layer.h"
#include "torchrig/module/tree.h"

namespace torchrig::detail {

template struct Expose<struct TrainingFlag, &torch::nn::Module::is_training_>;

namespace {

// One scope's claim on one module, with the flag that the module is to get back.
struct EvalClaim {
  const EvalFlags* scope;
  std::thread::id thread;
  bool training;
};

// The claims on each module, oldest first. Scopes on several threads end in any order, so one that
// is not the newest leaves the module alone, and hands its flag to the next. The mutex is recursive
// because a module's own train() runs under it.
struct EvalClaims {
  std::recursive_mutex mutex;
  std::unordered_map<const void*, std::vector<EvalClaim>> of;
};

EvalClaims& eval_claims() {
  static auto& claims = *new EvalClaims;
  return claims;
}

// Ends the scope's claim, and returns the flag that the module must have from now on.
bool end_claim(const EvalFlags* scope, const ModuleView& module) {
  const auto entry = eval_claims().of.find(module.identity());
  std::vector<EvalClaim>& claims = entry->second;
  const auto own = std::ranges::find(claims, scope, &EvalClaim::scope);
  const bool found = own->training;
  if (const auto next = claims.erase(own); next != claims.end()) {
    next->training = found;
    return false;
  }
  if (claims.empty()) eval_claims().of.erase(entry);
  return found;
}

bool is_claimed_by_another_thread(const ModuleView& module) {
  const auto entry = eval_claims().of.find(module.identity());
  return entry != eval_claims().of.end() && std::ranges::any_of(entry->second, [](const auto& c) {
           return c.thread != std::this_thread::get_id();
         });
}

}  // namespace

void set_training(const ModuleView& module, bool training) {
  if (module.is_training() == training) return;
  if (module.script() != nullptr) {
    set_own_training_flag(module, training);
  } else {
    module.native()->train(training);
  }
}

void set_own_training_flag(const ModuleView& module, bool training) {
  if (module.is_training() == training) return;
  if (const auto* script = module.script()) {
    script->_ivalue()->setAttr("training", training);
  } else {
    const auto* described = dynamic_cast<const DescribedLayer*>(module.native());
    module.native()->*member_of(MemberTag<TrainingFlag>()) =
        training && (described == nullptr || !described->stays_in_eval);
  }
}

EvalFlags::EvalFlags(const std::vector<ModuleView>& modules) {
  for (const ModuleView& root : modules) {
    const size_t first = held_.size();
    for (const auto& node : ModuleTree(root).nodes) {
      torch::nn::Module* native = node.module.native();
      held_.push_back({node.module, native != nullptr ? native->weak_from_this().lock() : nullptr,
                       first + node.parent});
    }
  }
  const std::scoped_lock lock(eval_claims().mutex);
  for (const Held& entry : held_) {
    eval_claims().of[entry.module.identity()].push_back(
        {this, std::this_thread::get_id(), entry.module.is_training()});
  }
  try {
    for (const Held& entry : held_) set_training(entry.module, false);
  } catch (...) {
    release();
    throw;
  }
}

EvalFlags::~EvalFlags() {
  release();
}

void EvalFlags::release() {
  const std::scoped_lock lock(eval_claims().mutex);
  // train() reaches all children, so it must not be called above one that another thread is using.
  std::vector<bool> is_in_use(held_.size());
  for (size_t i = held_.size(); i-- > 0;) {
    if (is_in_use[i] || is_claimed_by_another_thread(held_[i].module))
      is_in_use[i] = is_in_use[held_[i].parent] = true;
  }
  for (size_t i = 0; i < held_.size(); ++i) {
    const ModuleView& module = held_[i].module;
    (is_in_use[i] ? set_own_training_flag : set_training)(module, end_claim(this, module));
  }
}

}  // namespace torchrig::detail
