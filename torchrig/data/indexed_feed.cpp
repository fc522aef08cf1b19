#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/data/feed.h"
#include "torchrig/io/checksum.h"

namespace torchrig::detail {
namespace {

// One epoch for all ranks: a list of units, which are samples, or a sampler's whole batches.
struct EpochPlan {
  int64_t samples = 0;  // In the dataset.
  int64_t units = 0;
  std::vector<size_t> order = {};  // Empty for the dataset's own order.
  std::vector<size_t> ends = {};   // Where each batch ends in `order`.

  void append_unit(size_t unit, std::vector<size_t>& indices) const {
    if (ends.empty()) return indices.push_back(order.empty() ? unit : order[unit]);
    indices.insert(indices.end(), order.data() + (unit == 0 ? 0 : ends[unit - 1]),
                   order.data() + ends[unit]);
  }

  void validate() const {
    const auto beyond =
        std::ranges::find_if(order, [&](size_t i) { return std::cmp_greater_equal(i, samples); });
    if (beyond != order.end())
      fail("The sampler chose sample ", *beyond, ", but the dataset has ", samples, '.');
    if (!ends.empty() && (ends[0] == 0 || ends.back() != order.size() ||
                          std::ranges::adjacent_find(ends, std::greater_equal()) != ends.end()))
      fail("The sampler made an empty batch. Leave such batches out.");
  }
};

at::Tensor indices_to_tensor(const std::vector<size_t>& indices) {
  const at::Tensor tensor = at::empty({std::ssize(indices)}, at::kLong);
  std::ranges::copy(indices, tensor.data_ptr<int64_t>());
  return tensor;
}

std::vector<size_t> saved_indices(const c10::IValue& saved) {
  if (!saved.isTensor()) return {};
  const at::Tensor tensor = plain_cpu(saved.toTensor());
  return {tensor.data_ptr<int64_t>(), tensor.data_ptr<int64_t>() + tensor.numel()};
}

// A step takes the next batch_size * ranks units of the plan, and deals them out in turn. So one
// number, the position, says what is left, whatever the number of ranks.
class IndexedFeed : public Feed {
 public:
  IndexedFeed(const Deal& deal, IndexedSource source)
      : deal_(deal), options_(deal.options), source_(std::move(source)), first_size_(count()) {
    if (options_.sampler.makes_batches() && options_.batch_size != 1)
      fail("This sampler makes the batches, so leave LoaderOptions::batch_size out.");
    if (!options_.grows && !options_.sampler) require_a_step({first_size_, first_size_});
  }

  int64_t start() override {
    if (options_.grows && plan_ && count() < plan_->samples) {
      fail("The loader is in the middle of an epoch of ", plan_->samples,
           " samples, but the dataset has ", count(), ". Restore the dataset before the loop.");
    }
    if (!plan_) {
      EpochPlan plan = make_plan();
      require_agreement(plan);
      require_a_step(plan);
      plan_ = std::move(plan);
    }
    if (options_.shuffle && !options_.sampler && plan_->order.empty()) {
      plan_->order.resize(plan_->samples);
      std::iota(plan_->order.begin(), plan_->order.end(), 0);
      shuffle_portably(plan_->order, deal_.epoch_seed());
    }
    started_at_ = position_;
    return steps(*plan_, position_);
  }

  Step make(int worker, int64_t step) override {
    const EpochPlan& plan = plan_.value();  // NOLINT(*-unchecked-optional-access): start() made it.
    const int64_t start = started_at_ + (step * stride(plan));
    const int64_t taken = std::min(stride(plan), plan.units - start);
    const int64_t end = start + (options_.evaluation ? taken : round_up(taken, deal_.ranks));
    std::vector<size_t> indices;
    for (int64_t at = start + deal_.rank; at < end; at += deal_.ranks)
      plan.append_unit(at % plan.units, indices);
    const PrivateRandom random({.seed = derive_seed(deal_.epoch_seed(), start + deal_.rank)});
    return {source_.fetch(worker, indices), [this, next = start + taken] { position_ = next; }};
  }

  void rewind() override {
    position_ = 0;
    plan_.reset();
  }

  int64_t size() const override { return plan_ ? steps(*plan_, 0) : steps(make_plan(), 0); }
  int64_t remaining() const override { return plan_ ? steps(*plan_, position_) : size(); }

  // A sampler may depend on what has changed since the epoch began, so its plan is saved whole.
  void save(const Dict& state) const override {
    state.insert("position", position_);
    state.insert("samples", plan_ ? plan_->samples : first_size_);
    if (!options_.sampler || !plan_) return;
    state.insert("order", indices_to_tensor(plan_->order));
    state.insert("batch_ends", indices_to_tensor(plan_->ends));
  }

  std::function<void()> prepare_load(const c10::IValue& state) override {
    const int64_t position = saved_integer(state, "position");
    if (position == 0) return [] {};
    EpochPlan plan{.samples = saved_integer(state, "samples"),
                   .order = saved_indices(lookup(state, "order")),
                   .ends = saved_indices(lookup(state, "batch_ends"))};
    if (position < 0 || (!options_.grows && plan.samples != first_size_)) {
      fail("The loader was saved in the middle of an epoch of ", plan.samples,
           " samples, but now has ", first_size_, ". Change the data only between epochs.");
    }
    if (plan.order.empty() == static_cast<bool>(options_.sampler) ||
        plan.ends.empty() == options_.sampler.makes_batches()) {
      fail("The loader was saved in the middle of an epoch, with another kind of sampler. Change ",
           "samplers only between epochs.");
    }
    plan.units = count_units(plan);
    plan.validate();
    return [this, position, plan = std::move(plan)] {
      position_ = position;
      plan_ = plan;
    };
  }

 private:
  int64_t count() const {
    const std::optional<size_t> samples = source_.size();
    if (!samples) fail("A loader needs a dataset whose size() is known. Use make_stream_loader().");
    return static_cast<int64_t>(*samples);
  }

  int64_t count_units(const EpochPlan& plan) const {
    if (!options_.sampler) return plan.samples;
    return std::ssize(options_.sampler.makes_batches() ? plan.ends : plan.order);
  }

  int64_t stride(const EpochPlan& plan) const {
    return std::min(options_.batch_size, plan.units + 1) * deal_.ranks;
  }

  int64_t steps(const EpochPlan& plan, int64_t from) const {
    const int64_t left = std::max<int64_t>(
        0, plan.units - from - (options_.evaluation && !options_.drop_last ? deal_.rank : 0));
    return (options_.drop_last ? left : left + stride(plan) - 1) / stride(plan);
  }

  EpochPlan make_plan() const {
    EpochPlan plan{.samples = count()};
    if (!options_.grows && plan.samples != first_size_) {
      fail("A dataset's size is no longer the ", first_size_,
           " that its loader goes by. Set LoaderOptions::grows.");
    }
    if (options_.sampler) {
      const Epoch epoch{deal_.epoch, deal_.epoch_seed(), plan.samples, options_.shuffle};
      const PrivateRandom random({.seed = epoch.seed});
      if (!options_.sampler.makes_batches()) {
        plan.order = options_.sampler.order(epoch);
      } else {
        for (const Sampler::Order& batch : options_.sampler.batches(epoch)) {
          plan.order.insert(plan.order.end(), batch.begin(), batch.end());
          plan.ends.push_back(plan.order.size());
        }
      }
      plan.validate();
    }
    plan.units = count_units(plan);
    return plan;
  }

  void require_a_step(const EpochPlan& plan) const {
    if (options_.evaluation || steps(plan, 0) > 0) return;
    fail(options_.sampler ? "The sampler gives " : "The dataset has ", plan.units,
         plan.ends.empty() ? " samples" : " batches", ", too few for one step",
         options_.drop_last ? ". Lower batch_size, or turn drop_last off." : ".");
  }

  void require_agreement(const EpochPlan& plan) const {
    if (!deal_.team) return;
    const std::vector<std::string> all = deal_.team->gather_text(
        "a loader's epoch",
        concat(plan.samples, ' ', checksum(std::as_bytes(std::span(plan.order))),
               checksum(std::as_bytes(std::span(plan.ends)))));
    const auto other = std::ranges::find_if(all, [&](const auto& text) { return text != all[0]; });
    if (other == all.end()) return;
    fail("Ranks 0 and ", other - all.begin(), " differ in epoch ", deal_.epoch, ": ",
         std::stoll(all[0]) != std::stoll(*other)
             ? concat("their datasets have ", std::stoll(all[0]), " and ", std::stoll(*other),
                      " samples")
             : "their samplers chose different samples",
         ". Give all ranks the same, or set LoaderOptions::shard to false if each has its own "
         "data.");
  }

  const Deal& deal_;
  const LoaderOptions& options_;
  IndexedSource source_;
  int64_t first_size_;
  // Fixed from the start of the epoch's first loop.
  std::optional<EpochPlan> plan_;
  int64_t position_ = 0;
  int64_t started_at_ = 0;
};

}  // namespace

std::unique_ptr<Feed> make_feed(const Deal& deal, IndexedSource source) {
  return std::make_unique<IndexedFeed>(deal, std::move(source));
}

}  // namespace torchrig::detail
