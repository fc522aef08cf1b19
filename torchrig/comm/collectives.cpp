#include "torchrig/comm/collectives.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

// Runs an in-place collective on the tensor, or on a packed copy if the tensor will not do.
void in_place(const at::Tensor& tensor, at::ScalarType wire_type,
              const std::function<void(const at::Tensor&)>& collective) {
  const c10::InferenceMode mode(tensor.is_inference());
  const at::NoGradGuard no_grad;
  const at::Tensor wire = plain_values(tensor).to(wire_type);
  collective(wire);
  if (!same_elements(wire, tensor)) {
    tensor.detach().copy_(wire);
  } else if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

// Sums of small types would overflow, or have no kernel.
at::ScalarType reduction_type(at::ScalarType dtype) {
  if (at::isIntegralType(dtype, /*includeBool=*/true)) return at::kLong;
  return at::isFloat8Type(dtype) ? at::kFloat : dtype;
}

std::string call_name(const char* call, Reduce op) {
  constexpr std::array kOps{"sum", "mean", "min", "max"};
  return std::string(call) + " (" + kOps[static_cast<size_t>(op)] + ')';
}

// For a call whose ranks must agree on the shape, and not only on the number of elements.
Call call_on_shape(std::string_view what, const at::Tensor& tensor) {
  return Call(what, tensor, static_cast<int64_t>(c10::get_hash(tensor.sizes())));
}

// The root's tensor, where the others know only its dtype and its number of dimensions.
at::Tensor broadcast_with_shape(Team& team, const at::Tensor& own, int root) {
  at::DimVector sizes(own.sizes());
  broadcast_any(team, at::from_blob(sizes.data(), {own.dim()}, at::kLong), root);
  const at::Tensor result = team.rank() == root ? own : at::empty(sizes, own.options());
  broadcast_any(team, result, root);
  return result;
}

void broadcast_sparse(Team& team, const at::Tensor& tensor, int root) {
  const at::NoGradGuard no_grad;
  const at::Tensor own = tensor.is_sparse() ? tensor.detach().coalesce() : tensor.detach();
  std::vector<at::Tensor> parts = sparse_parts(own);
  for (at::Tensor& part : parts) part = broadcast_with_shape(team, part.variable_data(), root);
  replace_sparse_data(tensor,
                      from_sparse_parts(parts, own.sizes(), own.layout(), /*is_coalesced=*/true));
}

}  // namespace

void all_reduce_any(Team& team, const at::Tensor& tensor, Reduce op) {
  in_place(tensor, reduction_type(tensor.scalar_type()), [&](const at::Tensor& wire) {
    team.all_reduce(call_name("all_reduce", op), wire, op, true);
  });
}

void broadcast_any(Team& team, const at::Tensor& tensor, int root) {
  in_place(tensor, tensor.scalar_type(),
           [&](const at::Tensor& wire) { team.broadcast("broadcast", wire, root, true); });
}

std::vector<at::Tensor> gather_any(Team& team, std::string_view what, const at::Tensor& tensor) {
  const std::string dtype = dtype_name(tensor.scalar_type());
  std::string own = dtype;
  for (const int64_t size : tensor.sizes()) own += concat(' ', size);
  const auto texts = team.gather_text(what, own);
  std::vector<std::vector<int64_t>> shapes;
  int64_t longest = 0;
  for (const std::string& text : texts) {
    std::istringstream words(text);
    std::string other;
    words >> other;
    if (other != dtype) {
      fail("In ", what, ", rank ", team.world_ranks()[team.rank()], " has ", dtype, ", but rank ",
           team.world_ranks()[shapes.size()], " has ", other, ". Use one dtype on all ranks.");
    }
    shapes.emplace_back(std::istream_iterator<int64_t>(words), std::istream_iterator<int64_t>());
    longest = std::max(longest, c10::multiply_integers(shapes.back()));
  }
  const at::Tensor padded = at::zeros({longest}, tensor.options().requires_grad(false));
  padded.narrow(0, 0, tensor.numel()).copy_(plain_values(tensor).view(-1));
  const at::Tensor all = team.all_gather(what, padded);
  std::vector<at::Tensor> parts;
  for (const auto& shape : shapes) {
    const at::Tensor row = all[static_cast<int64_t>(parts.size())];
    parts.push_back(row.narrow(0, 0, c10::multiply_integers(shape)).view(shape));
  }
  return parts;
}

at::Tensor reduce_scatter_any(Team& team, const at::Tensor& tensor, Reduce op) {
  const int64_t part = tensor.numel() / team.size();
  // With parts padded like this, each is exactly one shard.
  const at::Tensor rows = at::zeros({team.size(), shard_stride(tensor.numel(), team.size())},
                                    tensor.options().dtype(reduction_type(tensor.scalar_type())));
  rows.narrow(1, 0, part).copy_(tensor.reshape({team.size(), part}));
  team.run(call_on_shape(call_name("reduce_scatter", op), tensor), tensor.device(), true,
           [&](Transport& transport, Waiter& waiter) {
             transport.reduce_scatter(as_real(rows), {op}, {}, waiter);
           });
  at::DimVector sizes(tensor.sizes());
  sizes[0] /= team.size();
  return at::empty(sizes, tensor.options()).copy_(rows[team.rank()].narrow(0, 0, part).view(sizes));
}

at::Tensor all_gather_any(Team& team, const at::Tensor& tensor) {
  at::DimVector sizes(tensor.sizes());
  sizes[0] *= team.size();
  at::Tensor all = at::empty(sizes, tensor.options());
  team.run(call_on_shape("all_gather", tensor), tensor.device(), true,
           [&](Transport& transport, Waiter& waiter) {
             transport.all_gather(plain_values(tensor), all, waiter);
           });
  return all;
}

at::Tensor all_to_all_any(Team& team, const at::Tensor& tensor) {
  at::Tensor received = at::empty(tensor.sizes(), tensor.options());
  const std::array<int64_t, 2> rows{team.size(), tensor.numel() / team.size()};
  team.run(call_on_shape("all_to_all", tensor), tensor.device(), true,
           [&](Transport& transport, Waiter& waiter) {
             transport.all_to_all(plain_values(tensor).view(rows), received.view(rows), waiter);
           });
  return received;
}

void by_device(at::TensorList tensors, const std::function<void(at::TensorList)>& collective) {
  std::array<std::vector<at::Tensor>, 2> lists;
  for (const at::Tensor& tensor : tensors) lists[tensor.is_cpu() ? 0 : 1].push_back(tensor);
  for (const auto& list : lists) collective(list);
}

void broadcast_tensors(Team& team, std::string_view what, at::TensorList tensors, int root) {
  std::vector<at::Tensor> dense;
  for (const at::Tensor& tensor : tensors) {
    if (!team.serves(tensor.device()) || tensor.is_mkldnn()) continue;
    if (tensor.layout() != at::kStrided) {
      broadcast_sparse(team, tensor, root);
    } else if (tensor.is_non_overlapping_and_dense()) {
      dense.push_back(tensor);
    } else {
      // An expanded tensor can be written only through its distinct elements.
      at::Tensor distinct = tensor.detach();
      for (int64_t d = 0; d < tensor.dim(); ++d) {
        if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
      }
      broadcast_any(team, distinct, root);
    }
  }
  by_device(dense, [&](at::TensorList list) { team.broadcast(what, list, root); });
}

}  // namespace torchrig::detail
