#include "torchrig/distributed/replica.h"

#include <torch/csrc/autograd/engine.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/distributed/collectives.h"
#include "torchrig/module/stock_layers.h"

namespace torchrig::detail {
namespace {

constexpr const char* kGradientCall = "the gradient reduction";

// Each parameter has these flags, whose sums tell all ranks what any rank has.
enum GradientFlag : uint8_t { kInBucket, kDense, kSparse, kFlagsPerParameter };

// One line for each parameter, and then for each buffer.
std::string describe_model(const ModuleTree& tree, const DdpOptions& options) {
  std::string text;
  for (const bool parameters : {true, false}) {
    for (const auto& slot : tree.slots) {
      if (slot.is_parameter != parameters) continue;
      const at::Tensor& t = slot.tensor;
      const auto& first = tree.slots[slot.first];
      text += concat(parameters ? "the parameter " : "the buffer ", quote(slot.name), ' ',
                     t.sizes(), " of ", dtype_name(t.scalar_type()), " on ", t.device().type(),
                     t.is_contiguous() ? "" : concat(" with strides ", t.strides()),
                     parameters && !t.requires_grad() ? ", frozen" : "",
                     &first != &slot ? ", tied to " + quote(first.name) : "", '\n');
    }
    text += parameters ? "no further parameter\n" : "no further buffer\n";
  }
  return text + concat("the DdpOptions {", options.sync_batch_norm, ", ", options.broadcast_buffers,
                       ", ", options.compress_gradients, ", ", options.bucket_bytes, "}\n");
}

void require_same_model(Job& job, const std::string& own) {
  const auto hashes = job.gather_text("make_ddp", std::to_string(std::hash<std::string>()(own)));
  const auto odd =
      std::ranges::find_if(hashes, [&](const auto& hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;
  const auto rank = odd - hashes.begin();
  const auto texts = job.gather_text("make_ddp", job.rank() == 0 || job.rank() == rank ? own : "");
  std::istringstream first(texts[0]);
  std::istringstream second(texts[rank]);
  std::string expected;
  std::string found;
  while (std::getline(first, expected) && std::getline(second, found) && expected == found) {
  }
  fail("The ranks' models differ: where rank 0 has ", expected, ", rank ", rank, " has ", found,
       ". Build the same model on all ranks.");
}

// Calls `collective` once for the tensors on the CPU, and once for the others.
void by_device(at::TensorList tensors, const std::function<void(at::TensorList)>& collective) {
  std::array<std::vector<at::Tensor>, 2> lists;
  for (const at::Tensor& tensor : tensors) lists[tensor.is_cpu() ? 0 : 1].push_back(tensor);
  for (const auto& list : lists) collective(list);
}

void broadcast_tensors(Job& job, std::string_view what, at::TensorList tensors, int root) {
  std::vector<at::Tensor> dense;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided || !job.serves(tensor.device())) continue;
    if (tensor.is_non_overlapping_and_dense()) {
      dense.push_back(tensor);
    } else {
      // An expanded tensor can be written only through its distinct elements.
      at::Tensor distinct = tensor.detach();
      for (int64_t d = 0; d < tensor.dim(); ++d) {
        if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
      }
      broadcast_any(job, distinct, root);
    }
  }
  by_device(dense, [&](at::TensorList list) { job.broadcast(what, list, root); });
}

}  // namespace

Replica::Replica(std::shared_ptr<Job> job, const ModuleView& module, const DdpOptions& options)
    : job_(std::move(job)),
      options_(options),
      number_(static_cast<int64_t>(job_->replicas.size())) {
  const ModuleTree tree(module);
  require_same_model(*job_, describe_model(tree, options));
  for (const auto* slot : tree.handles()) {
    const at::Tensor& tensor = slot->tensor;
    const ModuleView& layer = tree.nodes[slot->node].module;
    if (slot->is_parameter) static_cast<void>(job_->transport(tensor.device()));  // Or throws.
    if (&tree.slots[slot->first] == slot) state_.push_back(tensor);
    if (slot->is_parameter && (tensor.is_floating_point() || tensor.is_complex())) {
      parameters_.push_back(tensor);
      parameter_set_.insert(tensor.unsafeGetTensorImpl());
      expects_sparse_.push_back(has_sparse_gradient(layer));
    }
    if (!slot->is_parameter && options.broadcast_buffers &&
        !(options.sync_batch_norm && is_batch_norm(layer))) {
      drifting_buffers_.push_back(tensor);
    }
  }
  if (options.sync_batch_norm) interceptor_ = std::make_unique<BatchNormInterceptor>(*job_, tree);
  broadcast_state(0);
  job_->run(Call("make_ddp"), at::kCPU, false, [&](Transport& cpu, Waiter& waiter) {
    channels_[0] = cpu.open_channel(waiter);
    if (!job_->device().is_cpu())
      channels_[1] = job_->transport(job_->device()).open_channel(waiter);
    cpu.agree(waiter);
  });
}

void Replica::attach() {
  job_->replicas.push_back(weak_from_this());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    after_gradient(parameters_[i], weak_from_this(),
                   [this, i](const at::Tensor&) { on_gradient(i); });
  }
}

void Replica::broadcast_state(int root) {
  broadcast_tensors(*job_, "the broadcast of the model", state_, root);
}

bool Replica::reduces_any(at::TensorList parameters) const {
  return std::ranges::any_of(parameters, [&](const at::Tensor& p) {
    return parameter_set_.contains(p.unsafeGetTensorImpl());
  });
}

void Replica::on_gradient(size_t index) {
  if (no_sync_depth > 0) return;
  const std::scoped_lock lock(mutex_);
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  if (pass_.expired() || !in_pass_) {
    begin_pass();
    const auto pass = std::make_shared<bool>();
    pass_ = pass;
    // Models end their passes in one order, whichever of them backward reached first on this rank.
    torch::autograd::Engine::get_default_engine().queue_callback([job = job_, pass] {
      bool reduced = false;
      for (const auto& replica : job->live_replicas()) reduced = replica->finish_pass() || reduced;
      if (reduced && job->joining != nullptr) job->joining->end_backward();
    });
  }
  // During join() the finished ranks cannot follow buckets and BatchNorm at the same time.
  if (buckets_ && job_->joining == nullptr) buckets_->ready(index);
}

void Replica::begin_pass() {
  if (in_pass_ && buckets_) {
    job_->run(Call(kGradientCall), at::kCPU, false,
              [&](Transport&, Waiter& waiter) { buckets_->abandon(waiter); });
  }
  in_pass_ = true;
  // Parameters may have been frozen, thawed, cast or sharded since the last pass.
  bool changed = takes_part_.empty();
  takes_part_.resize(parameters_.size());
  planned_for_.resize(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& p = parameters_[i];
    const bool takes_part = p.requires_grad() && !job_->sharded.contains(p.unsafeGetTensorImpl());
    changed = changed || takes_part != takes_part_[i] || !planned_for_[i].type_equal(p.options());
    takes_part_[i] = takes_part;
    planned_for_[i] = p.options();
  }
  if (!changed || !(channels_[0] || channels_[1])) return;
  std::vector<at::Tensor> members(parameters_.size());
  for (size_t i = 0; i < members.size(); ++i) {
    if (takes_part_[i] && !expects_sparse_[i]) members[i] = parameters_[i];
  }
  // Without a channel of its own, the CPU's buckets are reduced when the pass ends.
  Transport* cpu = channels_[0] ? channels_[0].get() : &job_->transport(at::kCPU);
  buckets_.emplace(std::move(members), std::array{cpu, channels_[1].get()}, job_->size(),
                   options_.bucket_bytes, options_.compress_gradients);
}

bool Replica::finish_pass() {
  const std::scoped_lock lock(mutex_);
  if (!in_pass_ || pass_.expired()) return false;
  reduce(job_->announce(Announcement::kGradients, number_));
  return true;
}

void Replica::clear_gradients() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

void Replica::shadow_pass(int first_active_rank) {
  begin_pass();
  reduce(first_active_rank);
}

at::Tensor Replica::local_flags() const {
  at::Tensor flags =
      at::zeros({static_cast<int64_t>(parameters_.size()) * kFlagsPerParameter}, at::kFloat);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!takes_part_[i]) continue;
    float* own = flags.data_ptr<float>() + (i * kFlagsPerParameter);
    const at::Tensor& gradient = parameters_[i].grad();
    const bool will_be_taken = buckets_ && !buckets_->was_sent(i) && !expects_sparse_[i];
    if (buckets_ && buckets_->had_gradient(i)) own[kInBucket] = 1;
    if (gradient.defined())
      own[gradient.is_sparse() ? kSparse : will_be_taken ? kInBucket : kDense] = 1;
  }
  return flags;
}

bool Replica::can_take_norms() const {
  return ReducedNorms::is_possible() && job_->has_fast_kernels() &&
         job_->transport(at::kCPU).shows_pieces();
}

at::Tensor Replica::norm_of(const at::Tensor& gradient) {
  if (!can_take_norms() || !SquareSum::supports(gradient)) return {};
  const std::scoped_lock lock(mutex_);
  if (!norms_) norms_.emplace();
  if (at::Tensor norm = norms_->find(gradient); norm.defined()) return norm;
  SquareSum sum(gradient, job_->size());
  sum.add(gradient, {0, gradient.numel()});
  return sum.norm();
}

void Replica::average(at::TensorList gradients) {
  const auto suits = [&](const at::Tensor& gradient) {
    return SquareSum::supports(gradient) && norms_ && norms_->can_remember(gradient);
  };
  if (!norms_ || gradients.empty() || !std::ranges::all_of(gradients, suits)) {
    job_->all_reduce(kGradientCall, gradients, Reduce::Mean);
    return;
  }
  std::vector<SquareSum> sums;
  for (const at::Tensor& gradient : gradients) sums.emplace_back(gradient, job_->size());
  const auto add_up = [&](const std::vector<std::pair<size_t, Share>>& ranges) {
    for (const auto& [index, range] : ranges) sums[index].add(gradients[index], range);
  };
  // The call is all_reduce()'s, as a rank that has never clipped is in that one.
  job_->run(Call(kGradientCall, gradients, static_cast<int>(Reduce::Mean)), at::kCPU, false,
            [&](Transport& transport, Waiter& waiter) {
              transport.all_reduce_showing(gradients, Reduce::Mean, add_up, waiter);
            });
  for (size_t i = 0; i < sums.size(); ++i) norms_->remember(gradients[i], sums[i].norm());
}

// Returns the mean of the dense gradients, or none for a parameter that has none on any rank.
std::vector<at::Tensor> Replica::reduce_dense(const at::Tensor& flags) {
  std::vector<at::Tensor> means(parameters_.size());
  job_->run(Call(kGradientCall, {}, number_), at::kCPU, false, [&](Transport& cpu, Waiter& waiter) {
    if (buckets_) {
      means = buckets_->finish(flags, waiter);
    } else {
      cpu.all_reduce(flags, Reduce::Max, waiter);
    }
  });
  std::vector<at::Tensor> rest(parameters_.size());
  std::vector<at::Tensor> to_reduce;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const float* any = flags.data_ptr<float>() + (i * kFlagsPerParameter);
    if (any[kInBucket] == 0) means[i].reset();
    if (any[kDense] > 0) to_reduce.push_back(rest[i] = writable_gradient(parameters_[i]));
  }
  if (norms_) norms_->start_reduction();
  by_device(to_reduce, [&](at::TensorList list) { average(list); });
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (rest[i].defined()) means[i] = means[i].defined() ? means[i].add_(rest[i]) : rest[i];
  }
  return means;
}

void Replica::reduce_sparse(const at::Tensor& parameter) {
  at::Tensor& gradient = parameter.mutable_grad();
  const bool has_one = gradient.defined() && gradient.is_sparse();
  const at::Tensor own = has_one ? gradient.detach().coalesce() : at::Tensor();
  const at::Tensor nothing = at::empty({0}, parameter.options().requires_grad(false));
  // at::cat passes over the one-dimensional empty tensors of ranks that have no gradient.
  const at::Tensor indices =
      at::cat(gather_any(*job_, kGradientCall, has_one ? own.indices() : nothing.to(at::kLong)), 1);
  const at::Tensor values =
      at::cat(gather_any(*job_, kGradientCall, has_one ? own.values() : nothing));
  gradient = at::_sparse_coo_tensor_unsafe(indices, values.div_(job_->size()), parameter.sizes(),
                                           values.options().layout(at::kSparse))
                 .coalesce();
}

void Replica::reduce(int first_active_rank) {
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  const at::Tensor flags = local_flags();
  std::vector<at::Tensor> means = reduce_dense(flags);
  in_pass_ = false;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (flags.data_ptr<float>()[(i * kFlagsPerParameter) + kSparse] > 0) {
      reduce_sparse(parameters_[i]);
      if (means[i].defined()) means[i].add_(parameters_[i].grad());
    }
    if (means[i].defined()) parameters_[i].mutable_grad() = std::move(means[i]);
  }
  broadcast_tensors(*job_, "the broadcast of buffers", drifting_buffers_, first_active_rank);
}

}  // namespace torchrig::detail
