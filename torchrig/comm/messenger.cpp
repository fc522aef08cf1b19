#include "torchrig/comm/messenger.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/threads.h"

// Gloo ends the process if the two ends disagree on a size. So a message has three parts, each of
// which gives the size of the next: the dtype and the number of dimensions, the shape, the values.
namespace torchrig::detail {
namespace {

// One end of one message.
struct Envelope {
  BackendPtr gloo;
  int peer;
  uint32_t number;
  bool sends;

  void carry(uint32_t part, const at::Tensor& tensor) const {
    if (tensor.numel() == 0) return;
    // The low tags are left to those who use process_group().
    const auto tag = static_cast<int>((1U << 30U) + (((4 * number) + part) % (1U << 30U)));
    std::vector<at::Tensor> bytes{flat_view(tensor).view(at::kByte)};
    // The time-out is the Watch's, and counts from the start of the wait.
    (sends ? gloo->send(bytes, peer, tag) : gloo->recv(bytes, peer, tag))
        ->wait(std::chrono::years(1));
  }
};

}  // namespace

std::shared_future<at::Tensor> Messenger::send(const at::Tensor& tensor, int to) {
  return start_abandonable(
      [values = plain_cpu(tensor), envelope = Envelope{gloo_, to, sent_[to]++, true}] {
        block_broken_pipe_signal();
        envelope.carry(0, at::tensor({static_cast<int64_t>(values.scalar_type()), values.dim()}));
        envelope.carry(1, at::tensor(values.sizes()));
        envelope.carry(2, values);
        return at::Tensor();
      });
}

std::shared_future<at::Tensor> Messenger::receive(int from) {
  return start_abandonable([envelope = Envelope{gloo_, from, received_[from]++, false}] {
    block_broken_pipe_signal();
    const at::Tensor kind = at::empty({2}, at::kLong);
    envelope.carry(0, kind);
    const at::Tensor shape = at::empty({kind[1].item<int64_t>()}, at::kLong);
    envelope.carry(1, shape);
    at::Tensor values = at::empty(at::IntArrayRef(shape.const_data_ptr<int64_t>(), shape.numel()),
                                  static_cast<at::ScalarType>(kind[0].item<int64_t>()));
    envelope.carry(2, values);
    return values;
  });
}

}  // namespace torchrig::detail
