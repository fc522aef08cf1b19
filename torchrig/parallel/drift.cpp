#include "torchrig/parallel/drift.h"

#include <bit>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "torchrig/core/share.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"

namespace torchrig::detail {
namespace {

constexpr const char* kIfMeant = " If that is meant, turn DdpOptions::warn_of_drift off.";

bool is_stray(const at::Tensor& leaf, const std::vector<std::shared_ptr<Replica>>& replicas) {
  if (Share::of(leaf)) return false;
  return std::ranges::none_of(replicas, [&](const auto& r) { return r->has_any(leaf); }) &&
         Claim::team_of(leaf) == nullptr;
}

// Whole layers are often at fault. Naming the same tensor each time makes that one warning.
void keep_larger(at::Tensor& largest, const at::Tensor& other) {
  const auto order = [](const at::Tensor& t) { return std::pair(t.numel(), t.sizes().vec()); };
  if (!largest.defined() || order(other) > order(largest)) largest = other;
}

void warn_that_one_is_stray(const at::Tensor& leaf) {
  warn_once(concat(
      "A tensor of shape ", leaf.sizes(),
      " is being trained, but make_ddp() has not wrapped it. Its gradient is not averaged, so the "
      "ranks drift apart. After adding a layer, call make_ddp() again. Put a loose tensor in a "
      "torch::nn::ParameterList, and wrap that.",
      kIfMeant));
}

at::Tensor checksum_of_start(const at::Tensor& parameter) {
  if (parameter.layout() != at::kStrided || !parameter.is_non_overlapping_and_dense() ||
      parameter.is_conj() || parameter.is_neg() || parameter.numel() == 0) {
    return at::zeros({}, at::dtype(at::kLong).device(parameter.device()));
  }
  return flat_view(parameter).slice(0, 0, 256).view(at::kByte).sum();
}

}  // namespace

// While one lives, every backward pass of the process is watched, even one that reaches no replica.
// A stray is a leaf in no replica that has been written to between two of its gradients: an input
// that needs a gradient is not. Any thread may use it.
class StrayWatch : Immovable {
 public:
  static std::shared_ptr<StrayWatch> open() {
    const std::scoped_lock lock(current().mutex);
    auto watch = current().watch.lock();
    if (!watch) current().watch = watch = std::make_shared<StrayWatch>();
    return watch;
  }

  ~StrayWatch() { at::removeCallback(callback_); }

  void warn_of_strays() {
    std::unique_lock lock(mutex_);
    const at::Tensor largest = std::exchange(largest_, {});
    lock.unlock();
    if (largest.defined()) warn_that_one_is_stray(largest);
  }

 private:
  struct Current {
    std::mutex mutex;
    std::weak_ptr<StrayWatch> watch;
  };
  struct Sighting {
    TensorIdentity leaf;  // Keeps its address from reuse.
    int64_t version;
    std::optional<int64_t> checksum = {};
  };

  static Current& current() {
    static auto& instance = *new Current;
    return instance;
  }

  static std::unique_ptr<at::ObserverContext> on_node(const at::RecordFunction& /*record*/) {
    const auto node = torch::autograd::get_current_node();
    const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get());
    if (accumulator == nullptr || !is_stray(accumulator->variable, live_replicas())) return nullptr;
    std::unique_lock lock(current().mutex);
    const auto watch = current().watch.lock();
    lock.unlock();
    if (watch) watch->see(accumulator->variable);
    return nullptr;
  }

  void see(const at::Tensor& leaf) {
    const std::scoped_lock lock(mutex_);
    if (seen_.size() >= next_sweep_) {
      std::erase_if(seen_, [](const auto& entry) { return entry.second.leaf.has_gone(); });
      next_sweep_ = 2 * seen_.size();
    }
    const NoInterception hidden;
    const auto [entry, is_new] = seen_.try_emplace(leaf.unsafeGetTensorImpl(),
                                                   Sighting{TensorIdentity(leaf), leaf._version()});
    // Reading waits for a device, and an input that is new in each pass must not cost that.
    if (is_new && !leaf.is_cpu()) return;
    // LibTorch's SGD steps through data(), which leaves the version alone.
    Sighting& first = entry->second;
    const auto checksum = checksum_of_start(leaf).item<int64_t>();
    if (!first.checksum) first.checksum = checksum;
    if (first.version != leaf._version() || first.checksum != checksum) keep_larger(largest_, leaf);
  }

  std::mutex mutex_;
  std::unordered_map<const void*, Sighting> seen_;
  size_t next_sweep_ = 0;
  at::Tensor largest_;
  at::CallbackHandle callback_ = at::addGlobalCallback(
      at::RecordFunctionCallback(&on_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
};

DriftCheck::DriftCheck(Team& team, std::vector<std::pair<std::string, at::Tensor>> parameters)
    : team_(team), parameters_(std::move(parameters)) {}

void DriftCheck::end_pass() {
  if (watch_) watch_->warn_of_strays();
  // Several passes in a row, for programs whose passes alternate between losses.
  watch_ = team_.rank() == 0 && passes_ % 128 < 6 ? StrayWatch::open() : nullptr;
  ++passes_;
  if (passes_ > 1 && std::has_single_bit(passes_)) {
    for (const bool on_cpu : {true, false}) compare_weights(on_cpu);
  }
  read_comparisons();
}

void DriftCheck::compare_weights(bool on_cpu) {
  std::vector<size_t> indices;
  std::vector<at::Tensor> checksums;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].second.is_cpu() != on_cpu) continue;
    indices.push_back(i);
    checksums.push_back(checksum_of_start(parameters_[i].second));
  }
  if (indices.empty()) return;
  const at::Tensor own = at::stack(checksums);
  const at::Tensor extremes = at::stack({own, -own});
  team_.all_reduce("the comparison of weights", extremes, Reduce::Max);
  if (team_.rank() == 0 && !has_warned_)
    comparisons_.push_back({std::move(indices), LateCopy(extremes.sum(0).ne(0))});
}

void DriftCheck::read_comparisons() {
  for (; !comparisons_.empty() && comparisons_[0].differs.has_arrived(); comparisons_.pop_front()) {
    const at::Tensor unequal = comparisons_[0].differs.get().nonzero();
    if (unequal.numel() == 0 || std::exchange(has_warned_, true)) continue;
    warn(concat("The ranks have drifted apart: ",
                quote(parameters_[comparisons_[0].indices[unequal[0].item<int64_t>()]].first),
                " differs among them. All must step alike, from the same state and learning rate. "
                "Give a schedule the mean of a metric, and step LBFGS through rig::Optimizer.",
                kIfMeant));
  }
}

void warn_if_not_averaged(at::TensorList parameters) {
  const auto replicas = live_replicas();
  if (std::ranges::none_of(replicas, [](const auto& r) { return r->warns_of_drift_here(); }))
    return;
  for (const auto& replica : replicas) {
    if (!replica->warns_of_drift_here() || !replica->has_own_terms() ||
        !replica->has_any(parameters))
      continue;
    warn_once(
        concat("The optimizer is stepping with gradients that were never averaged, so the ranks "
               "drift apart. End a step's passes with one outside no_sync(). If that one throws, "
               "run it again, or call zero_grad() and skip the step.",
               kIfMeant));
  }
  at::Tensor largest;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && is_stray(parameter, replicas))
      keep_larger(largest, parameter);
  }
  if (largest.defined()) warn_that_one_is_stray(largest);
}

}  // namespace torchrig::detail
