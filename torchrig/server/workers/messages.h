#pragma once

#include <variant>

#include "torchrig/pool/pooled_variant.h"
#include "torchrig/server/backends/backend.h"

// Note [The front and a worker]
// They take turns. Each writes a message into memory that both map, and then sends a byte over a
// socket.
//
//   Setup -> Done            once, at the start
//   Load  -> Done | Failed
//   Run   -> Done | Failed | Writes
//
// During Run the worker may ask Need or Postpone. The answer to both is Places, or Failed.
namespace torchrig::detail::message {

/// The offset of each region in the arena, or -1 where the worker must not read it.
using Offsets = std::vector<int64_t>;

struct Setup {
  auto fields() {
    return std::tie(libraries, threads, device, arena_bytes, ipc_handle, ipc_offset,
                    most_output_bytes);
  }

  std::vector<std::string> libraries;
  int threads = 1;
  std::string device;
  int64_t arena_bytes = 0;
  std::string ipc_handle;
  int64_t ipc_offset = 0;
  int64_t most_output_bytes = 0;
};

struct Load {
  auto fields() { return std::tie(retired, model, path, kind, places); }

  /// The ids of models that it may drop.
  std::vector<int64_t> retired;
  int64_t model = 0;
  std::string path;
  ProgramFile::Kind kind = {};
  Offsets places;
};

struct Run {
  auto fields() {
    return std::tie(model, method, may_write, streams, places, inputs, has_own_state, own_state,
                    variants, lengths);
  }

  int64_t model = 0;
  std::string method;
  bool may_write = false;
  bool streams = false;
  Offsets places = {};
  TensorsByName inputs = {};
  bool has_own_state = false;
  Tensors own_state = {};
  /// A worker keeps nothing of a variant between calls.
  std::vector<HeldRows> variants = {};
  std::vector<int64_t> lengths = {};
};

/// Asks for the regions of one operator, and ends the use of those that were asked for last.
struct Need {
  auto fields() { return std::tie(regions); }

  std::vector<int64_t> regions;
};

/// The worker has read the rows that it needs of this table from the file.
struct Postpone {
  auto fields() { return std::tie(region); }

  int64_t region = 0;
};

struct Places {
  auto fields() { return std::tie(places); }

  Offsets places;
};

struct Done {
  auto fields() { return std::tie(outputs, own_state); }

  TensorsByName outputs = {};
  Tensors own_state = {};
};

struct Failed {
  auto fields() { return std::tie(status, text); }

  Status status = Status::ModelFailed;
  std::string text = {};
};

/// As WritesToItself.
struct Writes {
  static auto fields() { return std::tie(); }
};

using Any = std::variant<Setup, Load, Run, Need, Postpone, Places, Done, Failed, Writes>;

}  // namespace torchrig::detail::message
