#include <charconv>

#include "torchrig/c_api/model.h"
#include "torchrig/c_api/options.h"
#include "torchrig/comm/current.h"
#include "torchrig/comm/rendezvous.h"
#include "torchrig/module/move.h"

namespace torchrig::c_api {
namespace {

WorldOptions world_options(const char* options) {
  double seconds = -1;
  std::optional<at::Device> device;
  Options given(options);
  given.read("timeout", seconds);
  given.read("device", device);
  given.require_no_others();
  if (device && device->has_index())
    fail(
        R"(The option "device" has an index, but each rank takes the GPU of its place on its host. Give "cpu" or "cuda".)");
  WorldOptions chosen;
  if (seconds >= 0)
    chosen.timeout = std::chrono::milliseconds(std::lround(std::min(seconds, 1e8) * 1000));
  if (device) chosen.device_type = device->type();
  return chosen;
}

detail::LaunchInfo place_at(std::string_view address, int rank, int size) {
  if (size < 1 || size > detail::kMaxRanks || rank < 0 || rank >= size)
    fail("`rank` and `size` are ", rank, " and ", size,
         ". Give the number of ranks, and a rank from 0 that is below it.");
  if (size == 1) return {};
  const size_t colon = address.rfind(':');
  const std::string_view digits = address.substr(colon + 1);
  uint16_t port = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), port).ptr;
  if (colon == 0 || colon == std::string_view::npos || port == 0 ||
      end != digits.data() + digits.size())
    fail("`address` is ", quote(address),
         ". Give the HOST:PORT that torchrig_world_listen() gave rank 0.");
  return {.launcher = "the program",
          .rank = rank,
          .size = size,
          .local_rank = std::nullopt,
          .address = std::string(address.substr(0, colon)),
          .port = port,
          .may_bind_devices = true};
}

}  // namespace

struct JoinedRanks : Communicator {
  JoinedRanks(const WorldOptions& options, const std::optional<detail::LaunchInfo>& place)
      : Communicator(detail::open_world(options, place)) {}
};

}  // namespace torchrig::c_api

struct torchrig_world : torchrig::c_api::Handle<0x646c726f772e6772> {
  static constexpr const char* kTypeName = "torchrig_world";
  torchrig::c_api::JoinedRanks ranks;
};

using namespace torchrig::c_api;

torchrig_status torchrig_world_create(const char* options, torchrig_world** world) {
  return guarded(__func__, [&] {
    torchrig_world*& made = result(world, "world");
    made = new torchrig_world{{}, {world_options(options), std::nullopt}};
  });
}

torchrig_status torchrig_world_listen(const char* host, char* address, size_t address_size) {
  return guarded(__func__, [&] {
    required(address, "address");
    if (address_size > 0) *address = '\0';
    const std::string name = host == nullptr || *host == '\0' ? "127.0.0.1" : host;
    const size_t needed = name.size() + sizeof ":65535";
    if (address_size < needed)
      fail("`address_size` is ", address_size, ", but this address needs ", needed,
           " bytes. Give it TORCHRIG_ADDRESS_SIZE.");
    const std::string text =
        torchrig::detail::concat(name, ':', torchrig::detail::reserve_port(name));
    std::copy_n(text.c_str(), text.size() + 1, address);
  });
}

torchrig_status torchrig_world_join(const char* address, int32_t rank, int32_t size,
                                    const char* options, torchrig_world** world) {
  return guarded(__func__, [&] {
    torchrig_world*& made = result(world, "world");
    made = new torchrig_world{
        {}, {world_options(options), place_at(required(address, "address"), rank, size)}};
  });
}

torchrig_status torchrig_world_rank(const torchrig_world* world, int32_t* rank, int32_t* size) {
  return guarded(__func__, [&] {
    const torchrig::Communicator& ranks = checked(world, "world").ranks;
    result(rank, "rank") = ranks.rank();
    result(size, "size") = ranks.size();
  });
}

torchrig_status torchrig_model_distribute(torchrig_model* model, const torchrig_world* world,
                                          const char* options) {
  return guarded(__func__, [&] {
    Model& own = *checked(model, "model").shared;
    const torchrig::Communicator& ranks = checked(world, "world").ranks;
    torchrig::DdpOptions chosen;
    Options given(options);
    given.read("sync_batch_norm", chosen.sync_batch_norm);
    given.read("broadcast_buffers", chosen.broadcast_buffers);
    given.read("compress_gradients", chosen.compress_gradients);
    given.require_no_others();
    own.require_unfrozen();
    if (own.ddp) fail("The model is distributed already. Call this once.");
    if (own.has_had_optimizer)
      fail("The model has an optimizer. Call this before torchrig_optimizer_create().");
    torchrig::move_to(own.net, ranks.device());
    own.device = ranks.device();
    own.ddp.emplace(torchrig::make_ddp(own.net, ranks, chosen));
  });
}

torchrig_status torchrig_world_free(torchrig_world* world) {
  return free_handle(__func__, world, "world");
}
