#include "torchrig/comm/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>

#include "torchrig/comm/launch_info.h"

namespace torchrig::detail {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Null, with the reason in `problem`, if the address has no entry.
AddressList look_up(const std::string& address, int port, int type, std::string& problem) {
  addrinfo hints{};
  hints.ai_socktype = type;
  addrinfo* found = nullptr;
  const int error = ::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (error != 0) problem = concat("cannot resolve ", quote(address), ": ", ::gai_strerror(error));
  return {error == 0 ? found : nullptr, &freeaddrinfo};
}

AddressList resolve(const std::string& address, int port, int type) {
  std::string problem;
  AddressList list = look_up(address, port, type, problem);
  if (!list) fail("This host ", problem, ". Set MASTER_ADDR to an address of rank 0's host.");
  return list;
}

std::string numeric_name(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

Descriptor open_socket(const addrinfo& address, int flags = 0) {
  return Descriptor(::socket(address.ai_family, address.ai_socktype | SOCK_CLOEXEC | flags, 0));
}

}  // namespace

Descriptor listen_for_ranks(const std::string& address, int port) {
  std::vector<std::string> choices{"::", "0.0.0.0"};
  if (is_loopback(address)) choices = {address == "localhost" ? "127.0.0.1" : address};
  for (const std::string& choice : choices) {
    const AddressList local = resolve(choice, port, SOCK_STREAM);
    Descriptor fd = open_socket(*local);
    if (!fd) continue;
    const int on = 1;
    const int off = 0;
    ::setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (local->ai_family == AF_INET6)
      ::setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (::bind(fd.get(), local->ai_addr, local->ai_addrlen) == 0 &&
        ::listen(fd.get(), SOMAXCONN) == 0) {
      return fd;
    }
    if (errno == EADDRINUSE) break;
  }
  const SystemCause why;
  fail("Rank 0 cannot listen on port ", port, ": ", why,
       ". Set MASTER_PORT to a free port, and check that only one process has RANK=0.");
}

int port_of(const Descriptor& listener) {
  sockaddr_in6 own{};  // An IPv4 address is shorter, and has its port in the same place.
  socklen_t length = sizeof own;
  ::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&own), &length);
  return ntohs(own.sin6_port);
}

Reach try_connect(const std::string& address, int port, std::chrono::milliseconds patience) {
  std::string problem;
  const AddressList list = look_up(address, port, SOCK_STREAM, problem);
  if (!list) return {"", problem};
  int error = 0;
  for (const addrinfo* remote = list.get(); remote != nullptr; remote = remote->ai_next) {
    const Descriptor fd = open_socket(*remote, SOCK_NONBLOCK);
    error = fd && ::connect(fd.get(), remote->ai_addr, remote->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      pollfd ready{fd.get(), POLLOUT, 0};
      socklen_t length = sizeof error;
      error = ETIMEDOUT;
      if (::poll(&ready, 1, static_cast<int>(patience.count())) > 0) {
        ::getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &length);
      }
    }
    if (error == 0) return {numeric_name(remote->ai_addr, remote->ai_addrlen), ""};
  }
  return {"", std::generic_category().message(error)};
}

std::string own_address_towards(const std::string& address) {
  if (address == "localhost") return "127.0.0.1";
  const AddressList list = resolve(address, 9, SOCK_DGRAM);
  for (const addrinfo* remote = list.get(); remote != nullptr; remote = remote->ai_next) {
    const Descriptor fd = open_socket(*remote);
    sockaddr_storage own{};
    socklen_t length = sizeof own;
    auto* name = reinterpret_cast<sockaddr*>(&own);
    if (fd && ::connect(fd.get(), remote->ai_addr, remote->ai_addrlen) == 0 &&
        ::getsockname(fd.get(), name, &length) == 0) {
      return numeric_name(name, length);
    }
  }
  fail("This host has no route to ", quote(address), ". Check MASTER_ADDR and the network.");
}

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  utsname names{};
  ::uname(&names);
  std::error_code ignored;
  return concat(std::hash<std::string>()(concat(
      boot, names.nodename, std::filesystem::read_symlink("/proc/self/ns/net", ignored).string())));
}

}  // namespace torchrig::detail
