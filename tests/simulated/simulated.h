#pragma once

#include <cstdint>
#include <functional>
#include <string>

// An accelerator with two indices, under LibTorch's PrivateUse1 key. A program that links it has it
// if TORCHRIG_TEST_DEVICE is "simulated", and must then keep to the index LOCAL_RANK, if that is
// set. docs/devices.md says what it checks.
namespace simulated {

bool is_installed();

using FaultHandler = std::function<void(const std::string&)>;
/// Returns the one before. The first prints the fault and aborts.
FaultHandler set_fault_handler(FaultHandler handler);

/// How often any thread has blocked until the device was done, and in which call it last did.
int64_t host_waits();
std::string last_host_wait();

/// The most memory that has been allocated at once on the devices, since the last call.
int64_t take_peak_bytes();

/// The pinned memory in use, with each allocation rounded up to a power of two, as LibTorch does.
int64_t pinned_bytes();

/// The calls of this name that the process has made of an operator or of the backend.
int64_t calls_of(const std::string& name);

/// While it lives, streams wait for neither events nor collectives, as if those calls were removed.
class WaitsRemoved {
 public:
  WaitsRemoved();
  WaitsRemoved(const WaitsRemoved&) = delete;
  WaitsRemoved& operator=(const WaitsRemoved&) = delete;
  ~WaitsRemoved();
};

}  // namespace simulated
