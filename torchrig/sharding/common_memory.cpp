#include "torchrig/sharding/common_memory.h"

#include <sys/resource.h>

#include <ATen/ATen.h>

#include "torchrig/comm/together.h"
#include "torchrig/comm/transports/shared_file.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

// A container's /dev/shm is often tiny, so only a folder that the user names is used.
Descriptor create_common_file(int64_t bytes) {
  // Past this limit the kernel would end the process.
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_less(limit.rlim_cur, bytes))
    fail("That is past this process's limit on the size of a file.");
  const std::optional<std::string> folder = env_text("TORCHRIG_SHM_DIR");
  if (!folder) return memory_file("torchrig-weights", bytes);
  Descriptor file(::open(folder->c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (!file || ::ftruncate(file.get(), bytes) != 0)
    fail("Cannot make a file in ", *folder, ": ", errno_text(), '.');
  return file;
}

// Reserving the pages now turns a later SIGBUS into an error here.
void reserve_pages(const Descriptor& file, Range range) {
  if (range.size() == 0) return;
  errno = ::posix_fallocate(file.get(), range.begin, range.size());
  if (errno != 0) fail("Cannot reserve it: ", errno_text(), '.');
}

}  // namespace

at::Tensor make_common_memory(Team& team, int64_t bytes) {
  if (bytes == 0 || !team.transport(at::kCPU).is_within_host()) return {};
  constexpr const char* kCall = "fully_shard";
  Descriptor file;
  std::shared_ptr<Mapping> mapping;
  try {
    const std::string ticket = gather_results(&team, kCall, [&] {
      if (team.rank() > 0) return std::string();
      file = create_common_file(bytes);
      return ticket_for(file);
    })[0];
    together(&team, kCall, [&] {
      if (team.rank() > 0) file = open_by_ticket(ticket, bytes);
      if (!file) fail("Rank ", team.world_ranks()[team.rank()], " cannot open it.");
      mapping = std::make_shared<Mapping>(bytes, MAP_SHARED, file.get());
      reserve_pages(file, shard_of(bytes, team.rank(), team.size()));
    });
  } catch (const Error& error) {
    team.watch().require_health();
    if (team.rank() > 0) return {};
    warn_once(concat("The weights need ", format_bytes(bytes), " of shared memory. ", error.what(),
                     " So they are gathered, which is slower. Make room, or turn "
                     "FullyShardOptions::share_memory off to silence this."));
    return {};
  }
  return at::from_blob(mapping->data(), {bytes}, [mapping](void* /*data*/) {}, at::kByte);
}

}  // namespace torchrig::detail
