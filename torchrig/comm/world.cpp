#include "torchrig/comm/world.h"

#include "torchrig/comm/current.h"

namespace torchrig {

World::World(const WorldOptions& options) : Communicator(detail::open_world(options)) {}

}  // namespace torchrig
