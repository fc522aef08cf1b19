// LibTorch has no stable C++ ABI. On another minor version the loader usually stops at a symbol
// that is missing, before any constructor, and else our static initialisers may crash. So this file
// is a library of its own, which the loader relocates before those that depend on it, and the
// resolver of an indirect function speaks up then. Nothing is initialised yet, so it makes only
// system calls.

#include <unistd.h>

#include <cstdint>

#include <torch/version.h>

// Weak, since a LibTorch before 2.9 has none.
extern "C" __attribute__((weak)) uint64_t aoti_torch_abi_version();

namespace {

constexpr uint64_t kNeeded = (TORCH_VERSION_MAJOR << 8U) | TORCH_VERSION_MINOR;

class Line {
 public:
  Line& text(const char* words) {
    while (*words != '\0') bytes_[size_++] = *words++;
    return *this;
  }
  Line& version(uint64_t both) { return number(both >> 8U).text(".").number(both & 0xffU); }
  bool print() const { return ::write(STDERR_FILENO, bytes_, size_) > 0; }

 private:
  Line& number(uint64_t value) {
    if (value >= 10) number(value / 10);
    bytes_[size_++] = static_cast<char>('0' + (value % 10));
    return *this;
  }

  char bytes_[256];
  size_t size_ = 0;
};

void go_on() {}

void end_process() {
  ::_exit(2);
}

}  // namespace

extern "C" void (*torchrig_compare_versions())() {
  const uint64_t found = &aoti_torch_abi_version == nullptr ? 0 : aoti_torch_abi_version() >> 48U;
  if (found == kNeeded) return &go_on;
  Line line;
  line.text("torchrig: This build needs LibTorch ")
      .version(kNeeded)
      .text(", but the one that was loaded is ");
  found == 0 ? line.text("older than 2.9") : line.version(found);
  line.text(". Install the version that it needs, or build torchrig again.\n").print();
  return &end_process;
}

static void act_on_versions() __attribute__((ifunc("torchrig_compare_versions")));

// The process ends only here, so a program that opens the library with dlopen() outlives the usual
// failure.
__attribute__((constructor)) static void require_libtorch_of_the_build() {
  act_on_versions();
}
