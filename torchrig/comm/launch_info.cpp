#include "torchrig/comm/launch_info.h"

#include <sys/socket.h>

#include <array>
#include <initializer_list>

#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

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
  info.local_rank = env_integer(names.local_rank, 0, kMaxRanks);
  info.may_bind_devices = !info.local_rank;
  // Ranks that meet on loopback are all on one host.
  if (!info.local_rank && (info.size == 1 || is_loopback(info.address)))
    info.local_rank = info.rank;
  if (!info.local_rank) return info;
  const int local_rank = *info.local_rank;
  if (info.size > 1) require_below(names.local_rank, local_rank, names.size, info.size);
  if (names.local_size == nullptr) return info;
  if (const auto local_size = env_integer(names.local_size, 1, kMaxRanks)) {
    require_below(names.local_rank, local_rank, names.local_size, *local_size);
    if (*local_size > info.size)
      require_below(names.local_size, *local_size, names.size, info.size);
  }
  return info;
}

// A port that all ranks of a job agree on, below the range that Linux hands out by itself.
int port_from(const std::string& job) {
  uint32_t hash = 0;
  for (const char c : job) hash = (hash * 131) + static_cast<unsigned char>(c);
  return static_cast<int>(15000 + (hash % 15000));
}

std::string values_of(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* name : variables) text += env_text(name).value_or("") + '/';
  return text;
}

// The shell of a batch script, or of salloc, has the variables too, but is no task of srun's.
bool is_slurm_task() {
  const auto step = env_integer("SLURM_STEP_ID", INT32_MIN, UINT32_MAX);
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  if (step && (*step < 0 || *step >= kFirstSpecialStep)) return false;
  return env_text("SLURM_PROCID") && (step || env_text("ENVIRONMENT") != "BATCH");
}

const char* slurm_size_name() {
  return env_text("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
}

LaunchInfo read_torchrun() {
  LaunchInfo info =
      read_ranks({"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  info.launcher_hosts_store = env_flag("TORCHELASTIC_USE_AGENT_STORE");
  // A job script may copy srun's variables to these. Then srun made the ranks, and not torchrun.
  if (env_text(slurm_size_name()) == env_text("WORLD_SIZE") && is_slurm_task())
    info.may_bind_devices = true;
  return info;
}

LaunchInfo read_mpi(const VariableNames& names) {
  LaunchInfo info = read_ranks(names);
  info.may_bind_devices = true;
  if (info.address.empty() && env_integer(names.local_size, 1, kMaxRanks) == info.size)
    info.address = "127.0.0.1";
  return info;
}

LaunchInfo read_open_mpi() {
  LaunchInfo info = read_mpi({"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  if (info.port == 0)
    info.port = port_from(values_of({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}));
  return info;
}

void set_rendezvous_from_slurm(LaunchInfo& info) {
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
    const auto list = env_text(name);
    if (list && info.address.empty()) info.address = first_slurm_host(*list, name);
  }
  if (info.port == 0) info.port = port_from(values_of({"SLURM_JOB_ID", "SLURM_STEP_ID"}));
}

// MPICH and Intel MPI. MPICH gives a job no id. But on one host, one process has started all ranks,
// and made the socket that each has to it.
LaunchInfo read_mpich() {
  LaunchInfo info =
      read_mpi({"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  // Within a SLURM job, srun starts it on each host.
  if (env_integer("MPI_LOCALNRANKS", 1, kMaxRanks) != info.size && is_slurm_task())
    set_rendezvous_from_slurm(info);
  if (info.port != 0) return info;
  const auto socket = static_cast<int>(env_integer("PMI_FD", 0, INT32_MAX).value_or(-1));
  ucred starter{};
  socklen_t size = sizeof starter;
  if (env_text("I_MPI_HYDRA_UUID") || env_text("PMI_JOBID")) {
    info.port = port_from(values_of({"I_MPI_HYDRA_UUID", "PMI_JOBID"}));
  } else if (env_integer("MPI_LOCALNRANKS", 1, kMaxRanks) == info.size &&
             ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &starter, &size) == 0) {
    info.port = port_from(std::to_string(starter.pid));
  }
  return info;
}

LaunchInfo read_slurm() {
  LaunchInfo info =
      read_ranks({"SLURM", "SLURM_PROCID", slurm_size_name(), "SLURM_LOCALID", nullptr});
  set_rendezvous_from_slurm(info);
  info.may_bind_devices = true;
  return info;
}

// Its ranks would each train alone, and overwrite each other's files.
void refuse_other_launchers() {
  struct Other {
    const char* launcher;
    const char* rank;
    const char* size;  // Null if it tells none. Then only the ranks after 0 can know.
  };
  constexpr std::array<Other, 8> kOthers{{{"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
                                          {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
                                          {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"},
                                          {"horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"},
                                          {"Cray PALS", "PALS_RANKID", nullptr},
                                          {"aprun", "ALPS_APP_PE", nullptr},
                                          {"a PMIx launcher", "PMIX_RANK", nullptr},
                                          {"mpiexec -pmi-port", "PMI_ID", "MPI_LOCALNRANKS"}}};
  for (const auto& [launcher, rank, size] : kOthers) {
    const auto own = env_text(rank);
    if (!own || (own == "0" && (size == nullptr || env_text(size).value_or("1") == "1"))) continue;
    fail("This is one of several processes from ", launcher, " (", rank, '=', escape(*own),
         "), which torchrig cannot join. Give each RANK=$", rank,
         ", WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If they are meant to work apart, set RANK=0 "
         "and WORLD_SIZE=1.");
  }
}

}  // namespace

LaunchInfo read_launch_info() {
  LaunchInfo info;
  const bool is_open_mpi = env_text("OMPI_COMM_WORLD_RANK") || env_text("OMPI_COMM_WORLD_SIZE");
  // srun can set PMI's variables too, for tasks that use MPI.
  const bool is_mpich = (env_text("PMI_RANK") || env_text("PMI_SIZE")) &&
                        (env_text("MPI_LOCALRANKID") || !is_slurm_task());
  // Job scripts often export WORLD_SIZE alone, and leave the rank to srun or mpirun.
  if (env_text("RANK") ||
      (env_text("WORLD_SIZE") && !is_open_mpi && !is_mpich && !is_slurm_task())) {
    info = read_torchrun();
  } else if (is_open_mpi) {
    info = read_open_mpi();
  } else if (is_mpich) {
    info = read_mpich();
  } else if (is_slurm_task()) {
    info = read_slurm();
  } else {
    refuse_other_launchers();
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
