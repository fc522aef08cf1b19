#include "torchrig/sharding/common_memory.h"

#include <sys/resource.h>

#include <ATen/ATen.h>

#include "torchrig/comm/together.h"
#include "torchrig/comm/transports/shared_file.h"
#include "torchrig/core/environment.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kTensorAlignment = 64;

// A container's /dev/shm is often tiny, so only a folder that the user names is used.
Descriptor create_common_file(int64_t bytes) {
  // Past this limit the kernel would end the process.
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_less(limit.rlim_cur, bytes))
    fail("That is past this process's limit on the size of a file.");
  const std::optional<std::string> folder = env_text("TORCHRIG_SHM_DIR");
  if (!folder) return memory_file("torchrig-shares", bytes);
  Descriptor file(::open(folder->c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (!file || ::ftruncate(file.get(), bytes) != 0)
    fail("Cannot make a file in ", *folder, ": ", SystemCause(), '.');
  return file;
}

// Reserving the pages now turns a later SIGBUS into an error here.
void reserve_pages(const Descriptor& file, Range own) {
  if (own.size() == 0) return;
  errno = ::posix_fallocate(file.get(), own.begin, own.size());
  if (errno != 0) fail("Cannot reserve it: ", SystemCause(), '.');
}

at::Tensor map_together(Team& team, int64_t bytes) {
  constexpr const char* kCall = "fully_shard";
  Descriptor file;
  std::shared_ptr<Mapping> mapping;
  const std::string ipc_handle = gather_results(&team, kCall, [&] {
    if (team.rank() > 0) return std::string();
    file = create_common_file(bytes);
    return ipc_handle_for(file);
  })[0];
  together(&team, kCall, [&] {
    if (team.rank() > 0) file = open_ipc_handle(ipc_handle, bytes);
    if (!file) fail("Rank ", team.world_ranks()[team.rank()], " cannot open it.");
    mapping = std::make_shared<Mapping>(bytes, MAP_SHARED, file.get());
    reserve_pages(file, shard_of(bytes, team.rank(), team.size()));
  });
  return at::from_blob(mapping->data(), {bytes}, [mapping](void* /*data*/) {}, at::kByte);
}

}  // namespace

CommonMemory make_common_memory(Team& team, at::TensorList like, at::Device device) {
  const auto bytes_for = [](const at::Tensor& t) {
    return t.defined() ? static_cast<int64_t>(t.nbytes()) : 0;
  };
  std::vector<int64_t> starts{0};
  for (const at::Tensor& tensor : like)
    starts.push_back(starts.back() + round_up(bytes_for(tensor), kTensorAlignment));
  const int64_t total = std::max(starts.back(), kTensorAlignment);
  at::Tensor bytes;
  if (team.size() == 1) {
    bytes = at::empty({total}, at::dtype(at::kByte).device(device));
  } else {
    try {
      bytes = map_together(team, total);
    } catch (const Error& error) {
      team.watch().require_health();
      return {{}, concat("They need ", format_bytes(total), ". ", error.what())};
    }
  }
  CommonMemory made{std::vector<at::Tensor>(like.size()), {}};
  for (size_t i = 0; i < like.size(); ++i) {
    // Each has a version of its own, as if it were alone.
    if (like[i].defined())
      made.tensors[i] = bytes.narrow(0, starts[i], bytes_for(like[i]))
                            .view(like[i].scalar_type())
                            .variable_data();
  }
  return made;
}

}  // namespace torchrig::detail
