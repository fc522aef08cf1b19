#include "torchrig/server/exchange.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {

std::span<std::byte> Exchange::next(size_t bytes) {
  if (bytes > kBytes - at_)
    fail("A call's inputs or outputs are past the limit of ", format_bytes(kBytes), '.');
  most_ = std::max(most_, at_ + bytes);
  return {memory_.data() + std::exchange(at_, at_ + round_up(bytes, sizeof(int64_t))), bytes};
}

void Exchange::put(int64_t number) {
  std::memcpy(next(sizeof number).data(), &number, sizeof number);
}

void Exchange::put_bytes(std::span<const std::byte> bytes) {
  put(std::ssize(bytes));
  std::ranges::copy(bytes, next(bytes.size()).begin());
}

void Exchange::put(std::string_view text) {
  put_bytes(std::as_bytes(std::span(text)));
}

void Exchange::put(const std::vector<int64_t>& numbers) {
  put_bytes(std::as_bytes(std::span(numbers)));
}

void Exchange::put(const TensorsByName& tensors) {
  put(std::ssize(tensors));
  for (const auto& [name, tensor] : tensors) {
    put(name);
    put(static_cast<int64_t>(tensor.scalar_type()));
    put(tensor.sizes().vec());
    const at::Tensor dense = tensor.contiguous();
    put_bytes(bytes_of(dense));
  }
}

int64_t Exchange::take_number() {
  int64_t number = 0;
  std::memcpy(&number, next(sizeof number).data(), sizeof number);
  return number;
}

std::string Exchange::take_text() {
  const std::span bytes = take_bytes();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::vector<int64_t> Exchange::take_numbers() {
  const std::span bytes = take_bytes();
  const auto* first = reinterpret_cast<const int64_t*>(bytes.data());
  return {first, first + (bytes.size() / sizeof(int64_t))};
}

TensorsByName Exchange::take_tensors() {
  TensorsByName tensors;
  for (int64_t left = take_number(); left > 0; --left) {
    std::string name = take_text();
    const auto dtype = static_cast<at::ScalarType>(take_number());
    const at::Tensor tensor = at::empty(take_numbers(), dtype);
    const std::span bytes = take_bytes();
    if (bytes.size() != tensor.nbytes()) fail("A worker's message is damaged.");
    std::ranges::copy(bytes, bytes_of(tensor).begin());
    tensors.emplace_back(std::move(name), tensor);
  }
  return tensors;
}

void Exchange::send(Message kind) const {
  while (::send(socket_.get(), &kind, 1, MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

Message Exchange::receive(ServerClock::time_point deadline, int spins_for_us) {
  at_ = kStart;
  // A small call is over sooner than a sleeping thread wakes.
  for (const auto end = ServerClock::now() + std::chrono::microseconds(spins_for_us);
       ServerClock::now() < end; std::this_thread::yield()) {
    if (Message kind = Message::None; ::recv(socket_.get(), &kind, 1, MSG_DONTWAIT) >= 0)
      return kind;
  }
  for (ServerClock::time_point now; (now = ServerClock::now()) < deadline;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now).count();
    pollfd waiting{socket_.get(), POLLIN, 0};
    if (::poll(&waiting, 1, static_cast<int>(std::min<int64_t>(left, 1'000'000))) <= 0) continue;
    Message kind = Message::None;
    if (::recv(socket_.get(), &kind, 1, 0) >= 0 || errno != EINTR) return kind;
  }
  return Message::None;
}

void Exchange::hang_up() const {
  ::shutdown(socket_.get(), SHUT_RDWR);
}

void Exchange::trim() {
  constexpr size_t kKept = 16 << 20;
  if (const size_t used = std::exchange(most_, 0); used > kKept)
    ::madvise(memory_.data() + kKept, used - kKept, MADV_REMOVE);
}

}  // namespace torchrig::detail
