#include "torchrig/comm/launch_info.h"

#include <initializer_list>

#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kMaxRanks = 1 << 20;

// What one launcher calls a rank's place.
struct VariableNames {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

int required_integer(const char* name, int64_t low, int64_t high, const char* because) {
  const auto value = env_integer(name, low, high);
  if (!value) {
    fail(name, " is not set, though ", because, " is. Set it, or start the program with ",
         "`torchrig run`, torchrun, srun or mpirun.");
  }
  return static_cast<int>(*value);
}

void require_below(const char* name, int64_t value, const char* limit_name, int64_t limit) {
  if (value >= limit) {
    fail(name, " is ", value, ", which contradicts ", limit_name, '=', limit,
         ". Correct one of them.");
  }
}

LaunchInfo read_ranks(const VariableNames& names) {
  LaunchInfo info{.launcher = names.launcher};
  info.rank = required_integer(names.rank, 0, kMaxRanks, names.size);
  info.size = required_integer(names.size, 1, kMaxRanks, names.rank);
  require_below(names.rank, info.rank, names.size, info.size);
  info.address = env_text("MASTER_ADDR").value_or("");
  info.port = static_cast<int>(env_integer("MASTER_PORT", 1, 65535).value_or(0));
  // Ranks that meet on loopback are all on one host. Otherwise the local rank cannot be guessed.
  const bool one_host = info.size == 1 || is_loopback(info.address);
  info.local_rank = one_host && !env_text(names.local_rank)
                        ? info.rank
                        : required_integer(names.local_rank, 0, kMaxRanks, names.rank);
  if (info.size > 1) require_below(names.local_rank, info.local_rank, names.size, info.size);
  if (names.local_size == nullptr) return info;
  if (const auto local_size = env_integer(names.local_size, 1, kMaxRanks)) {
    require_below(names.local_rank, info.local_rank, names.local_size, *local_size);
    if (*local_size > info.size)
      require_below(names.local_size, *local_size, names.size, info.size);
  }
  return info;
}

// A port that all ranks of a job agree on, below the range that Linux hands out by itself.
int port_from(std::initializer_list<const char*> variables) {
  uint32_t hash = 0;
  for (const char* name : variables) {
    for (const char c : env_text(name).value_or("") + '/') {
      hash = (hash * 131) + static_cast<unsigned char>(c);
    }
  }
  return static_cast<int>(15000 + (hash % 15000));
}

LaunchInfo read_torchrun() {
  LaunchInfo info =
      read_ranks({"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  info.launcher_hosts_store = env_flag("TORCHELASTIC_USE_AGENT_STORE");
  return info;
}

LaunchInfo read_open_mpi() {
  LaunchInfo info = read_ranks({"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  if (info.address.empty() &&
      env_integer("OMPI_COMM_WORLD_LOCAL_SIZE", 1, kMaxRanks) == info.size) {
    info.address = "127.0.0.1";
  }
  if (info.port == 0) info.port = port_from({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  return info;
}

LaunchInfo read_slurm() {
  const char* size = env_text("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  LaunchInfo info = read_ranks({"SLURM", "SLURM_PROCID", size, "SLURM_LOCALID", nullptr});
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
    const auto list = env_text(name);
    if (list && info.address.empty()) info.address = first_slurm_host(*list, name);
  }
  if (info.port == 0) info.port = port_from({"SLURM_JOB_ID", "SLURM_STEP_ID"});
  return info;
}

// The shell of a batch script, or of salloc, has the variables too, but is no task of srun's.
bool is_slurm_task() {
  const auto step = env_integer("SLURM_STEP_ID", INT32_MIN, UINT32_MAX);
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  if (step && (*step < 0 || *step >= kFirstSpecialStep)) return false;
  return env_text("SLURM_PROCID") && (step || env_text("ENVIRONMENT") != "BATCH");
}

}  // namespace

LaunchInfo read_launch_info() {
  LaunchInfo info;
  const bool is_open_mpi = env_text("OMPI_COMM_WORLD_RANK") || env_text("OMPI_COMM_WORLD_SIZE");
  // Job scripts often export WORLD_SIZE alone, and leave the rank to srun or mpirun.
  if (env_text("RANK") || (env_text("WORLD_SIZE") && !is_open_mpi && !is_slurm_task())) {
    info = read_torchrun();
  } else if (is_open_mpi) {
    info = read_open_mpi();
  } else if (is_slurm_task()) {
    info = read_slurm();
  }
  if (info.size > 1 && info.address.empty()) {
    fail("MASTER_ADDR is not set. Set it, on all ranks, to the address of rank 0's host.");
  }
  if (info.size > 1 && info.port == 0) {
    fail("MASTER_PORT is not set. Set it, on all ranks, to a free port on rank 0's host.");
  }
  return info;
}

std::string first_slurm_host(const std::string& list, const char* variable) {
  std::string host;
  bool valid = true;
  for (size_t at = 0; valid && at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      valid = list[at] != ']';
      host += list[at];
      continue;
    }
    const size_t digits_end = list.find_first_not_of("0123456789", at + 1);
    const size_t close = list.find_first_not_of("0123456789,-", at + 1);
    valid = close != std::string::npos && list[close] == ']' && digits_end > at + 1;
    host += list.substr(at + 1, digits_end - at - 1);
    at = close;
  }
  if (!valid || host.empty()) {
    fail(variable, " is ", quote(list), ", which is no host list. Correct it, or set MASTER_ADDR.");
  }
  return host;
}

bool is_loopback(const std::string& address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

}  // namespace torchrig::detail
