#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include <torch/version.h>

// Weak, since a LibTorch before 2.9 has none.
extern "C" __attribute__((weak, visibility("default"))) uint64_t aoti_torch_abi_version();

namespace torchrig::detail {
namespace {

// LibTorch has no stable C++ ABI, so on another minor version even our static initialisers may
// crash. This runs before them, and so before there is a caller to give an error to.
__attribute__((constructor(101))) void require_libtorch_of_the_build() {
  const uint64_t version = &aoti_torch_abi_version == nullptr ? 0 : aoti_torch_abi_version();
  const auto major = static_cast<int>(version >> 56);
  const auto minor = static_cast<int>((version >> 48) & 0xff);
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;
  std::fprintf(stderr, "torchrig: This build needs LibTorch %d.%d, but the one that was loaded is ",
               TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
  if (version == 0) {
    std::fputs("older than 2.9", stderr);
  } else {
    std::fprintf(stderr, "%d.%d", major, minor);
  }
  std::fputs(". Install the version that it needs, or build torchrig again.\n", stderr);
  std::_Exit(2);
}

}  // namespace
}  // namespace torchrig::detail
