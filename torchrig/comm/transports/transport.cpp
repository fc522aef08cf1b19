#include "torchrig/comm/transports/transport.h"

#include <c10/util/hash.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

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
  if ((call + other_call).find("fully sharded") != std::string::npos) cure = kFullyShardedCure;
  return concat("The ranks are in different collectives: rank ", rank, " is in ", call,
                ", but rank ", other_rank, " is in ", other_call,
                call == other_call ? " with other arguments" : "", ". ", cure);
}

void Transport::reduce_scatter_then_gather(at::TensorList reduced, Reduction how,
                                           const ChunkVisitor& visit, at::TensorList gathered,
                                           Waiter& waiter) {
  reduce_scatter(reduced, how, {}, waiter);
  all_gather_shards(gathered, visit, waiter);
}

Transport::Completion Transport::start_sum(const at::Tensor& tensor, bool /*compress*/) {
  return [this, tensor](Waiter& waiter) { all_reduce(tensor, Reduce::Sum, waiter); };
}

}  // namespace torchrig::detail
