#include "torchrig/comm/transports/shared_segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <chrono>
#include <thread>

#include "torchrig/comm/transports/shared_file.h"
#include "torchrig/core/environment.h"

namespace torchrig::detail {
namespace {

constexpr size_t kSlotBytes = 4096;
// Ranks with a core each mostly arrive within this of each other, and waking costs about 50 µs.
constexpr std::chrono::microseconds kSpinTime{2000};

// Each member holds a lock on one byte, which the kernel drops when the process ends.
struct flock member_lock(int member) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = member;
  lock.l_len = 1;
  return lock;
}

}  // namespace

// One member's place at the barrier. Only it writes `step`, `left` and `calls`. A step's call is
// written before the step, and stays until all have passed the next barrier.
struct SharedSegment::Slot {
  alignas(128) std::atomic<uint32_t> step;
  std::atomic<uint32_t> sleepers;
  std::atomic<bool> left;
  std::array<Call, 2> calls;
};

std::string SharedSegment::folder() {
  return env_text("TORCHRIG_SHM_DIR").value_or("/dev/shm");
}

SharedSegment::SharedSegment(std::vector<int> ranks, int index, const std::string& ipc_handle)
    : ranks_(std::move(ranks)), index_(index), has_own_core_(size() <= usable_cores()) {
  if (index == 0) {
    create();
  } else {
    attach(ipc_handle);
  }
  struct flock lock = member_lock(index_);
  if (::fcntl(fd_.get(), F_SETLK, &lock) != 0) fail("cannot lock a segment: ", SystemCause());
  memory_ = std::make_unique<Mapping>(bytes(), MAP_SHARED | MAP_POPULATE, fd_.get());
}

SharedSegment::~SharedSegment() {
  slot(index_).left = true;
}

void SharedSegment::create() {
  fd_ = Descriptor(::open(folder().c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  // Reserving the pages now turns a later SIGBUS into an error here.
  if (fd_) errno = ::posix_fallocate(fd_.get(), 0, static_cast<off_t>(bytes()));
  if (!fd_ || errno != 0) {
    const SystemCause why;
    fail("cannot take ", format_bytes(static_cast<int64_t>(bytes())), " in ", folder(), ": ", why);
  }
}

std::string SharedSegment::ipc_handle() const {
  return ipc_handle_for(fd_);
}

void SharedSegment::attach(const std::string& ipc_handle) {
  fd_ = open_ipc_handle(ipc_handle, bytes());
  if (!fd_) {
    fail("rank ", ranks_[index_], " cannot open the memory of rank ", ranks_[0],
         "; they must have one user and one process namespace");
  }
}

size_t SharedSegment::bytes() const {
  return ranks_.size() * (kSlotBytes + (2 * kBufferBytes));
}

SharedSegment::Slot& SharedSegment::slot(int member) const {
  static_assert(sizeof(Slot) <= kSlotBytes);
  return *reinterpret_cast<Slot*>(memory_->data() + (member * kSlotBytes));
}

std::byte* SharedSegment::buffer(int member) const {
  return memory_->data() + (ranks_.size() * kSlotBytes) +
         (((2 * member) + (round_ % 2)) * kBufferBytes);
}

bool SharedSegment::has_arrived(int member) const {
  return static_cast<int32_t>(slot(member).step.load() - step_) >= 0;
}

void SharedSegment::barrier(Waiter& waiter) {
  Slot& own = slot(index_);
  own.calls[++step_ % 2] = waiter.call();
  own.step = step_;
  if (own.sleepers > 0) ::syscall(SYS_futex, &own.step, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
  for (int member = 0; member < size(); ++member) {
    if (!has_arrived(member)) wait_for(member, waiter);
  }
  const Call& first = slot(0).calls[step_ % 2];
  for (int member = 1; member < size(); ++member) {
    const Call& call = slot(member).calls[step_ % 2];
    if (call.signature == first.signature) continue;
    waiter.give_up(describe_mismatch(ranks_[0], first.describe(), ranks_[member], call.describe()));
  }
}

void SharedSegment::wait_for(int member, Waiter& waiter) const {
  // Yielding costs little on a core of our own, and on a shared one lets the late rank run.
  const auto spin_until =
      std::chrono::steady_clock::now() + (has_own_core_ ? kSpinTime : kSpinTime / 40);
  while (std::chrono::steady_clock::now() < spin_until) {
    if (has_arrived(member)) return;
    ::sched_yield();
  }
  Slot& other = slot(member);
  ++other.sleepers;
  const AtExit awake([&] { --other.sleepers; });
  while (true) {
    const timespec tick{0, 100'000'000};
    ::syscall(SYS_futex, &other.step, FUTEX_WAIT, step_ - 1, &tick, nullptr, 0);
    if (has_arrived(member)) return;
    check_members(waiter);
    waiter.still_waiting();
  }
}

void SharedSegment::check_members(Waiter& waiter) const {
  for (int member = 0; member < size(); ++member) {
    struct flock lock = member_lock(member);
    if (member == index_ || ::fcntl(fd_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK ||
        has_arrived(member)) {
      continue;
    }
    if (slot(member).left) waiter.look_for_cause();
    // A launcher blames whoever exits first, so that rank gets a head start.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    waiter.give_up(concat(
        "Rank ", ranks_[index_], " waited in ", waiter.call().describe(), ", but rank ",
        ranks_[member],
        slot(member).left
            ? " has left the job. It failed, or ran out of batches early: see its output, and give "
              "all ranks the same number of steps, or use join()."
            : " has died. It crashed or was killed, perhaps for lack of memory: see its output."));
  }
}

}  // namespace torchrig::detail
