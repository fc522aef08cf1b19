#include "torchrig/distributed/backends/transport.h"

#include <c10/util/hash.h>

#include "torchrig/core/posix.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {

Call::Call(std::string_view what, at::TensorList tensors, int64_t detail)
    : signature(c10::get_hash(what, detail)) {
  what.copy(name.data(), name.size() - 1);
  for (const at::Tensor& tensor : tensors) {
    elements += tensor.numel();
    dtype = tensor.scalar_type();
    signature = c10::get_hash(signature, tensor.numel(), dtype);
  }
}

std::string Call::describe() const {
  if (dtype == at::ScalarType::Undefined) return name.data();
  return concat(name.data(), " of ", elements, ' ', dtype_name(dtype), " values");
}

std::string describe_mismatch(int rank, const std::string& call, int other_rank,
                              const std::string& other_call) {
  const char* cure =
      call.starts_with(kJoinCall) || other_call.starts_with(kJoinCall)
          ? "A collective in the loop of join() must come after the step, and also be in the "
            "function that finished ranks step with."
          : "All ranks must make the same calls in the same order. If one ran out of batches "
            "early, use make_loader() or join(). To evaluate on one rank, use an Evaluation.";
  return concat("The ranks are in different collectives: rank ", rank, " is in ", call,
                ", but rank ", other_rank, " is in ", other_call,
                call == other_call ? " with other arguments" : "", ". ", cure);
}

// Shares start at multiples of 16 elements, so that vector loops split as in an unsharded step.
int64_t Share::stride(int64_t numel, int ranks) {
  return round_up<int64_t>((numel + ranks - 1) / ranks, 16);
}

Share Share::of(int64_t numel, int rank, int ranks) {
  const int64_t step = stride(numel, ranks);
  return {std::min(numel, rank * step), std::min(numel, (rank + 1) * step)};
}

Transport::Completion Transport::start_sum(const at::Tensor& tensor, bool /*compress*/) {
  return [this, tensor](Waiter& waiter) { all_reduce(tensor, Reduce::Sum, waiter); };
}

}  // namespace torchrig::detail
