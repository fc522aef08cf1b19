#include "torchrig/parallel/drift.h"

#include <bit>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "torchrig/core/share.h"
#include "torchrig/core/text.h"
#include "torchrig/core/unset.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"

namespace torchrig::detail {
namespace {

constexpr const char* kIfMeant = " If that is meant, turn DdpOptions::warn_of_drift off.";

// Whole layers are often at fault, and the largest tensor is the easiest to recognise.
void keep_larger(at::Tensor& largest, const at::Tensor& other) {
  const auto order = [](const at::Tensor& t) { return std::pair(t.numel(), t.sizes().vec()); };
  if (!largest.defined() || order(other) > order(largest)) largest = other;
}

[[noreturn]] void reject_stray(const at::Tensor& leaf) {
  fail_as(Error::Kind::Drift, "A tensor of shape ", leaf.sizes(),
          " is being trained beside a model from make_ddp(), but nothing averages its gradient, so "
          "the ranks drift apart. Give it to that model's rig::Optimizer, or wrap its module too. "
          "If each rank is to have its own, call mark_rank_local() on it.");
}

at::Tensor checksum_of_start(const at::Tensor& parameter) {
  if (parameter.layout() != at::kStrided || !parameter.is_non_overlapping_and_dense() ||
      parameter.is_conj() || parameter.is_neg() || parameter.numel() == 0 || is_unset(parameter)) {
    return at::zeros({}, at::dtype(at::kLong).device(parameter.device()));
  }
  return flat_view(parameter).slice(0, 0, 256).view(at::kByte).sum();
}

}  // namespace

bool is_stray(const at::Tensor& leaf, const std::vector<std::shared_ptr<Replica>>& replicas) {
  return std::ranges::none_of(replicas, [&](const auto& r) { return r->has_any(leaf); }) &&
         !Share::of(leaf) && Claim::team_of(leaf) == nullptr && !is_rank_local(leaf);
}

// While one lives, every backward pass of the process is watched, even one that reaches no replica.
// A stray is being trained if it has been written to between two of its gradients: an input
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

  struct Trained {
    at::Tensor largest;
    int64_t count = 0;
    int64_t checksum = 0;
  };

  /// The trained strays that are still there, as they were at their last gradients.
  Trained trained() {
    const std::scoped_lock lock(mutex_);
    Trained all;
    for (const auto& [key, sighting] : seen_) {
      const at::Tensor leaf = sighting.leaf.lock();
      if (!sighting.is_trained || !leaf.defined() || !is_stray(leaf, live_replicas())) continue;
      keep_larger(all.largest, leaf);
      ++all.count;
      all.checksum += sighting.checksum.value_or(0);
    }
    return all;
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
    bool is_trained = false;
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
    Sighting& last = entry->second;
    const auto checksum = checksum_of_start(leaf).item<int64_t>();
    last.is_trained = last.is_trained || last.version != leaf._version() ||
                      last.checksum.value_or(checksum) != checksum;
    last.checksum = checksum;
  }

  std::mutex mutex_;
  std::unordered_map<const void*, Sighting> seen_;
  size_t next_sweep_ = 0;
  at::CallbackHandle callback_ = at::addGlobalCallback(
      at::RecordFunctionCallback(&on_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
};

DriftCheck::DriftCheck(Team& team, std::vector<std::pair<std::string, at::Tensor>> parameters)
    : team_(team), parameters_(std::move(parameters)) {}

void DriftCheck::end_pass() {
  // Several passes in a row, for programs whose passes alternate between losses.
  const auto watched = std::exchange(watch_, passes_ % 128 < 6 ? StrayWatch::open() : nullptr);
  ++passes_;
  if (watched) compare_strays(*watched);
  if (passes_ > 1 && (std::has_single_bit(passes_) || passes_ % 256 == 0)) {
    for (const bool on_cpu : {true, false}) compare_weights(on_cpu);
  }
  read_comparisons();
}

// A stray that only some ranks train is their own. One that is the same on all has done no harm.
void DriftCheck::compare_strays(StrayWatch& watch) {
  const auto [largest, count, checksum] = watch.trained();
  std::array<int64_t, 4> most{count, -count, checksum, -checksum};
  team_.all_reduce("the comparison of unwrapped tensors",
                   at::from_blob(most.data(), {4}, at::kLong), Reduce::Max);
  if (most[0] == -most[1] && most[2] != -most[3]) reject_stray(largest);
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
  comparisons_.push_back({std::move(indices), LateCopy(extremes.sum(0).ne(0))});
}

void DriftCheck::read_comparisons() {
  while (!comparisons_.empty() && comparisons_[0].differs.has_arrived()) {
    const Comparison comparison = std::move(comparisons_[0]);
    comparisons_.pop_front();
    const at::Tensor unequal = comparison.differs.get().nonzero();
    if (unequal.numel() == 0) continue;
    fail_as(Error::Kind::Drift, "The ranks have drifted apart: ",
            quote(parameters_[comparison.indices[unequal[0].item<int64_t>()]].first),
            " differs among them. All must step alike, from the same state and learning rate. "
            "Give a schedule the mean of a metric, and step LBFGS through rig::Optimizer.",
            kIfMeant);
  }
}

void require_averaged(at::TensorList parameters) {
  const auto replicas = live_replicas();
  if (std::ranges::none_of(replicas, &Replica::checks_drift)) return;
  for (const auto& replica : replicas) {
    if (!replica->checks_drift() || !replica->has_own_terms(parameters)) continue;
    fail_as(
        Error::Kind::Drift,
        "These gradients were never averaged, so a step would set the ranks apart. End a step's "
        "passes with one outside no_sync(). If that one throws, run it again, or call "
        "zero_grad() and skip the step.",
        kIfMeant);
  }
  at::Tensor largest;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && is_stray(parameter, replicas))
      keep_larger(largest, parameter);
  }
  if (largest.defined()) reject_stray(largest);
}

}  // namespace torchrig::detail
