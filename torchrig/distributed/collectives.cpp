#include "torchrig/distributed/collectives.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor packed(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

// Runs an in-place collective on the tensor, or on a packed copy if the tensor will not do.
void in_place(const at::Tensor& tensor, at::ScalarType wire_type,
              const std::function<void(const at::Tensor&)>& collective) {
  const c10::InferenceMode mode(tensor.is_inference());
  const at::NoGradGuard no_grad;
  const at::Tensor wire = packed(tensor).to(wire_type);
  collective(wire);
  if (!same_elements(wire, tensor)) {
    tensor.detach().copy_(wire);
  } else if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& tensor, Job* job) {
    at::Tensor total = tensor.clone(at::MemoryFormat::Contiguous);
    all_reduce_any(*job, total, Reduce::Sum);
    return total;
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {differentiable_sum(job_for_backward(), gradients[0]), {}};
  }
};

struct ConcatenateRanks : torch::autograd::Function<ConcatenateRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor, int64_t dim,
                            Job* job) {
    const auto parts = gather_any(*job, "concatenate", tensor);
    int64_t start = 0;
    for (int rank = 0; rank < job->size(); ++rank) {
      std::vector<int64_t> expected = parts[0].sizes().vec();
      if (parts[rank].dim() == parts[0].dim()) expected[dim] = parts[rank].size(dim);
      if (parts[rank].sizes() != at::IntArrayRef(expected)) {
        fail("Cannot concatenate the shape ", parts[0].sizes(), " of rank 0 and ",
             parts[rank].sizes(), " of rank ", rank, ": they may differ only in dimension ", dim,
             '.');
      }
      if (rank < job->rank()) start += parts[rank].size(dim);
    }
    context->saved_data["own"] = std::vector<int64_t>{dim, start, tensor.size(dim)};
    return at::cat(parts, dim);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto own = context->saved_data["own"].toIntVector();
    return {differentiable_sum(job_for_backward(), gradients[0]).narrow(own[0], own[1], own[2]),
            {},
            {}};
  }
};

}  // namespace

void all_reduce_any(Job& job, const at::Tensor& tensor, Reduce op) {
  constexpr std::array kNames{"all_reduce (sum)", "all_reduce (mean)", "all_reduce (min)",
                              "all_reduce (max)"};
  at::ScalarType wire_type = tensor.scalar_type();
  if (at::isIntegralType(wire_type, /*includeBool=*/true)) wire_type = at::kLong;
  if (at::isFloat8Type(wire_type)) wire_type = at::kFloat;
  in_place(tensor, wire_type, [&](const at::Tensor& wire) {
    job.all_reduce(kNames[static_cast<size_t>(op)], wire, op, true);
  });
}

void broadcast_any(Job& job, const at::Tensor& tensor, int root) {
  in_place(tensor, tensor.scalar_type(),
           [&](const at::Tensor& wire) { job.broadcast("broadcast", wire, root, true); });
}

std::vector<at::Tensor> gather_any(Job& job, std::string_view what, const at::Tensor& tensor) {
  const std::string dtype = dtype_name(tensor.scalar_type());
  std::string own = dtype;
  for (const int64_t size : tensor.sizes()) own += concat(' ', size);
  const auto texts = job.gather_text(what, own);
  std::vector<std::vector<int64_t>> shapes;
  int64_t longest = 0;
  for (const std::string& text : texts) {
    std::istringstream words(text);
    std::string other;
    words >> other;
    if (other != dtype) {
      fail("In ", what, ", rank ", job.rank(), " has ", dtype, ", but rank ", shapes.size(),
           " has ", other, ". Use one dtype on all ranks.");
    }
    shapes.emplace_back(std::istream_iterator<int64_t>(words), std::istream_iterator<int64_t>());
    longest = std::max(longest, c10::multiply_integers(shapes.back()));
  }
  const at::Tensor padded = at::zeros({longest}, tensor.options().requires_grad(false));
  padded.narrow(0, 0, tensor.numel()).copy_(packed(tensor).view(-1));
  const at::Tensor all = job.all_gather(what, padded);
  std::vector<at::Tensor> parts;
  for (const auto& shape : shapes) {
    const at::Tensor row = all[static_cast<int64_t>(parts.size())];
    parts.push_back(row.narrow(0, 0, c10::multiply_integers(shape)).view(shape));
  }
  return parts;
}

at::Tensor differentiable_sum(const std::shared_ptr<Job>& job, const at::Tensor& tensor) {
  return SumOverRanks::apply(tensor, job.get());
}

at::Tensor differentiable_concatenate(const std::shared_ptr<Job>& job, const at::Tensor& tensor,
                                      int64_t dim) {
  return ConcatenateRanks::apply(tensor, c10::maybe_wrap_dim(dim, tensor.dim()), job.get());
}

std::shared_ptr<Job> job_for_backward() {
  auto job = Job::if_distributed();
  if (!job) fail("backward() needs the other ranks, but the World is gone. Keep it until the end.");
  return job;
}

}  // namespace torchrig::detail
