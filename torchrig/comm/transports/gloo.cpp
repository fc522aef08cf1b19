#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/core/environment.h"

namespace torchrig::detail {

BackendPtr make_gloo(const BackendSpec& spec) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(spec.timeout);
  std::istringstream interfaces(env_text("GLOO_SOCKET_IFNAME").value_or(""));
  for (std::string name; std::getline(interfaces, name, ',');) {
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  }
  if (options->devices.empty()) {
    options->devices.push_back(Gloo::createDeviceForHostname(spec.own_address));
  }
  options->threads = 2 * static_cast<int>(options->devices.size());
  return c10::make_intrusive<Gloo>(spec.store, spec.rank, spec.size, options);
}

}  // namespace torchrig::detail
