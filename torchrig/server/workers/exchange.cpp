#include "torchrig/server/workers/exchange.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

constexpr size_t kMessageStart = 4096;

// Writes the fields of a message, or with `kReads` reads them. A worker may have damaged those.
template <bool kReads>
class MessageCodec {
 public:
  explicit MessageCodec(std::byte* memory) : memory_(memory) {}

  size_t end() const { return at_; }

  template <typename Value>
    requires std::is_scalar_v<Value>
  void code(Value& value) {
    auto number = static_cast<int64_t>(value);
    code_bytes(&number, sizeof number);
    value = static_cast<Value>(number);
  }

  void code(std::string& text) {
    code_size(text);
    code_bytes(text.data(), text.size());
  }

  template <typename Item>
  void code(std::vector<Item>& items) {
    code_size(items);
    if constexpr (std::has_unique_object_representations_v<Item> &&
                  std::is_trivially_copyable_v<Item>) {
      code_bytes(items.data(), items.size() * sizeof(Item));
    } else {
      for (Item& item : items) code(item);
    }
  }

  template <typename Record>
    requires requires(Record& record) { record.fields(); }
  void code(Record& record) {
    std::apply([&](auto&... field) { (this->code(field), ...); }, record.fields());
  }

  void code(std::pair<std::string, at::Tensor>& named) {
    code(named.first);
    code(named.second);
  }

  void code(at::Tensor& tensor) {
    at::ScalarType dtype = kReads ? at::kByte : tensor.scalar_type();
    std::vector<int64_t> sizes = kReads ? std::vector<int64_t>() : tensor.sizes().vec();
    code(dtype);
    code(sizes);
    tensor = kReads ? at::empty(sizes, dtype) : tensor.contiguous();
    code_bytes(bytes_of(tensor).data(), tensor.nbytes());
  }

  void code(message::Any& any) {
    size_t kind = any.index();
    code(kind);
    if constexpr (kReads)
      any = empty_message(kind, std::make_index_sequence<std::variant_size_v<message::Any>>());
    std::visit([&](auto& each) { this->code(each); }, any);
  }

 private:
  template <size_t... Kinds>
  static message::Any empty_message(size_t kind, std::index_sequence<Kinds...> /*all*/) {
    static const std::array all{message::Any(std::in_place_index<Kinds>)...};
    return all.at(kind);
  }

  void require_room(size_t bytes) const {
    if (bytes > Exchange::kBytes - at_)
      throw StatusError(Status::TooLarge, "A call's inputs or outputs are past the limit of ",
                        format_bytes(Exchange::kBytes), '.');
  }

  void code_size(auto& container) {
    size_t size = container.size();
    code(size);
    require_room(size);
    container.resize(size);
  }

  void code_bytes(void* own, size_t bytes) {
    require_room(bytes);
    if (bytes > 0)
      kReads ? std::memcpy(own, memory_ + at_, bytes) : std::memcpy(memory_ + at_, own, bytes);
    at_ += round_up(bytes, sizeof(int64_t));
  }

  std::byte* memory_;
  size_t at_ = kMessageStart;
};

}  // namespace

void Exchange::send(message::Any message) {
  MessageCodec<false> writer(memory_.data());
  const AtExit note([&] { most_ = std::max(most_, writer.end()); });
  writer.code(message);
  while (::send(socket_.get(), "", 1, MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

std::optional<message::Any> Exchange::receive(ServerClock::time_point deadline, int spins_for_us) {
  if (!wait(deadline, spins_for_us)) return std::nullopt;
  MessageCodec<true> reader(memory_.data());
  message::Any message;
  reader.code(message);
  most_ = std::max(most_, reader.end());
  return message;
}

bool Exchange::wait(ServerClock::time_point deadline, int spins_for_us) const {
  char signal = 0;
  // A small call is over sooner than a sleeping thread wakes.
  for (const auto end = ServerClock::now() + std::chrono::microseconds(spins_for_us);
       ServerClock::now() < end; std::this_thread::yield()) {
    if (const ssize_t got = ::recv(socket_.get(), &signal, 1, MSG_DONTWAIT); got >= 0)
      return got > 0;
  }
  for (ServerClock::time_point now; (now = ServerClock::now()) < deadline;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now).count();
    pollfd waiting{socket_.get(), POLLIN, 0};
    if (::poll(&waiting, 1, static_cast<int>(std::min<int64_t>(left, 1'000'000))) <= 0) continue;
    if (const ssize_t got = ::recv(socket_.get(), &signal, 1, 0); got >= 0 || errno != EINTR)
      return got > 0;
  }
  return false;
}

void Exchange::hang_up() const {
  ::shutdown(socket_.get(), SHUT_RDWR);
}

void Exchange::trim() {
  constexpr size_t kKept = 16 << 20;
  // Not after each step of a sequence with a large state, which would fault it in again.
  if (most_ <= kKept || (most_ <= 16 * kKept && ServerClock::now() < next_trim_)) return;
  ::madvise(memory_.data() + kKept, std::exchange(most_, 0) - kKept, MADV_REMOVE);
  next_trim_ = ServerClock::now() + std::chrono::seconds(5);
}

}  // namespace torchrig::detail
