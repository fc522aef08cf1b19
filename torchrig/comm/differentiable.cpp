#include "torchrig/comm/differentiable.h"

#include "torchrig/comm/collectives.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The form in which an autograd context can hold a team.
struct SavedTeam : torch::CustomClassHolder {
  std::weak_ptr<Team> team;
};

// Each rank's input reaches every rank's output, so its gradient is a sum over the ranks too.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor, Team* team) {
    save_team(*context, *team);
    at::Tensor total = tensor.clone(at::MemoryFormat::Contiguous);
    all_reduce_any(*team, total, Reduce::Sum);
    return total;
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {differentiable_sum(*saved_team(*context), gradients[0]), {}};
  }
};

// Backward sums the whole gradient over the ranks, and keeps this rank's rows of it.
struct ConcatenateRanks : torch::autograd::Function<ConcatenateRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor, int64_t dim,
                            Team* team) {
    save_team(*context, *team);
    const auto parts = gather_any(*team, "concatenate", tensor);
    int64_t start = 0;
    for (int rank = 0; rank < team->size(); ++rank) {
      std::vector<int64_t> expected = parts[0].sizes().vec();
      if (parts[rank].dim() == parts[0].dim()) expected[dim] = parts[rank].size(dim);
      if (parts[rank].sizes() != at::IntArrayRef(expected)) {
        fail("Cannot concatenate the shape ", parts[0].sizes(), " of rank ", team->world_ranks()[0],
             " and ", parts[rank].sizes(), " of rank ", team->world_ranks()[rank],
             ": they may differ only in dimension ", dim, '.');
      }
      if (rank < team->rank()) start += parts[rank].size(dim);
    }
    context->saved_data["own"] = std::vector<int64_t>{dim, start, tensor.size(dim)};
    return at::cat(parts, dim);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto own = context->saved_data["own"].toIntVector();
    return {differentiable_sum(*saved_team(*context), gradients[0]).narrow(own[0], own[1], own[2]),
            {},
            {}};
  }
};

}  // namespace

at::Tensor differentiable_sum(Team& team, const at::Tensor& tensor) {
  return SumOverRanks::apply(tensor, &team);
}

at::Tensor differentiable_concatenate(Team& team, const at::Tensor& tensor, int64_t dim) {
  return ConcatenateRanks::apply(tensor, c10::maybe_wrap_dim(dim, tensor.dim()), &team);
}

void save_team(AutogradContext& context, Team& team) {
  auto saved = c10::make_intrusive<SavedTeam>();
  saved->team = team.weak_from_this();
  context.saved_data["team"] = c10::IValue::make_capsule(std::move(saved));
}

std::shared_ptr<Team> saved_team(AutogradContext& context) {
  auto team = static_cast<const SavedTeam&>(*context.saved_data["team"].toCapsule()).team.lock();
  if (!team) {
    fail(
        "backward() needs the other ranks, but the World or communicator of the forward pass is "
        "gone. Keep it until the end.");
  }
  return team;
}

}  // namespace torchrig::detail
