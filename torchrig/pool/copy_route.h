#pragma once

#include <array>
#include <functional>
#include <optional>

#include <c10/core/Stream.h>

#include "torchrig/pool/weights.h"

namespace torchrig::detail {

/// What tests and the server change in a pool.
struct PoolHooks {
  /// Runs before each transfer, with the name of its first tensor, and may sleep or throw.
  std::function<void(const std::string&)> before_transfer = {};
  /// Whether memory that is freed is filled with NaNs.
  bool poison = false;
  /// Whether other processes can map the arena.
  bool is_shared = false;
};

/// Takes bytes into the arena. On the CPU they are read straight into it, and there are no events.
/// On a device they go through pinned memory and a copy stream, and events order that stream
/// against the compute stream, which is the calling thread's current one.
class CopyRoute : Immovable {
 public:
  explicit CopyRoute(at::Device device);
  ~CopyRoute();

  bool is_direct() const { return !copies_; }

  /// Has `read` fill host memory that goes to `to`. One thread at a time, unless direct.
  void fill(const at::Tensor& to, const std::function<void(std::span<std::byte>)>& read);
  void copy(const at::Tensor& to, const at::Tensor& host);

  std::optional<c10::Stream> compute_stream() const;
  Event after_copies() const;
  Event after_compute() const;
  void copies_wait_for(const Event& event) const;
  void compute_waits_for(const Event& event) const;

 private:
  struct Staging {
    at::Tensor memory;
    Event in_use;
  };

  std::optional<c10::Stream> copies_;
  std::array<Staging, 3> staging_;
  size_t next_staging_ = 0;
};

}  // namespace torchrig::detail
