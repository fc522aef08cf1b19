#include <sys/resource.h>
#include <sys/wait.h>

#include <random>
#include <thread>

#include <c10/core/CPUAllocator.h>

#include "tests/cpu/tuned.h"
#include "torchrig/core/environment.h"
#include "torchrig/cpu/block_cache.h"
#include "torchrig/cpu/spare_memory.h"

namespace {

using rig::detail::BlockCache;
constexpr int64_t kMiB = 1 << 20;

int64_t plenty() {
  return int64_t{1} << 40;
}

int64_t page_faults() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

TEST(Allocator, ReusesFreedMemoryWithoutFaultsUnlessTurnedOff) {
  const auto faults_of_ten = [](bool keep) {
    const rig::World world({.device_type = torch::kCPU, .keep_freed_memory = keep});
    torch::ones(64 * kMiB, torch::kByte);
    const int64_t before = page_faults();
    for (int i = 0; i < 10; ++i) torch::ones((64 - i) * kMiB, torch::kByte);
    EXPECT_EQ(rig::cached_memory_bytes() >= 55 * kMiB, keep);
    return page_faults() - before;
  };
  EXPECT_LT(4 * faults_of_ten(true), faults_of_ten(false));
}

TEST(Allocator, ReleasesOnRequestAndAtTheEndWhileTensorsLiveOn) {
  Tensor survivor;
  {
    const rig::CpuTuning tuning;
    torch::ones(8 * kMiB);
    survivor = torch::ones(kMiB / 3);
    EXPECT_GT(rig::cached_memory_bytes(), 0);
    rig::release_cached_memory();
    EXPECT_EQ(rig::cached_memory_bytes(), 0);
    torch::ones(8 * kMiB);
  }
  EXPECT_EQ(rig::cached_memory_bytes(), 0);
  EXPECT_EQ(survivor.sum().item<int64_t>(), kMiB / 3);
  EXPECT_EQ(survivor.resize_(kMiB)[kMiB / 4].item<float>(), 1);
  EXPECT_EQ(rig::cached_memory_bytes(), 0);
}

TEST(Allocator, FreesBarePointersFromBeforeAndAfter) {
  void* before = c10::GetCPUAllocator()->raw_allocate(kMiB);
  void* during = nullptr;
  const Tensor x = torch::randn({64, 4096});
  const Tensor expected = torch::gelu(x);
  {
    const rig::CpuTuning tuning;
    c10::GetCPUAllocator()->raw_deallocate(before);
    during = c10::GetCPUAllocator()->raw_allocate(kMiB);
    EXPECT_TRUE(same(torch::gelu(x), expected));
  }
  c10::GetCPUAllocator()->raw_deallocate(during);
  EXPECT_EQ(rig::cached_memory_bytes(), 0);
}

TEST(Allocator, ReportsALackOfMemoryAsLibTorchDoes) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer ends the process";
#endif
  const rig::CpuTuning tuning;
  EXPECT_THAT(error_of<c10::Error>([] { return torch::empty(int64_t{1} << 52, torch::kByte); }),
              HasSubstr("can't allocate memory"));
}

TEST(Allocator, WorksInAChildThatForksWhileAnotherThreadAllocates) {
  const rig::CpuTuning tuning;
  const Tensor inherited = torch::full({kMiB}, 7, torch::kByte);
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) c10::GetCPUAllocator()->allocate(kMiB);
  });
  for (int i = 0; i < 20; ++i) {
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(20);
      const c10::DataPtr block = c10::GetCPUAllocator()->allocate(kMiB);
      std::memset(block.get(), 1, kMiB);
      ::_exit(*inherited.const_data_ptr<uint8_t>());
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    ASSERT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 7) << status;
  }
}

TEST(BlockCache, NeverOverlapsBlocksAndStaysNearThePeakAsSizesVary) {
  BlockCache cache(plenty);
  std::mt19937 random(3);
  int64_t peak = 0;
  for (int step = 0; step < 2000; ++step) {
    const auto length = static_cast<int64_t>(1 + (random() % 512));
    std::map<std::byte*, int64_t> blocks;
    int64_t used = 0;
    for (const int64_t width : {3, 12, 3, 200, 9, 200, 12}) {
      const int64_t bytes = length * width * 4096;
      blocks.emplace(static_cast<std::byte*>(cache.allocate(bytes)), bytes);
      peak = std::max(peak, used += bytes);
      ASSERT_LE(used + cache.kept_bytes(), (peak * 3 / 2) + (16 * kMiB)) << step;
    }
    std::byte* end = nullptr;
    for (const auto& [start, bytes] : blocks) {
      ASSERT_GE(start, std::exchange(end, start + bytes));
      if (step % 100 == 0) start[0] = start[bytes - 1] = std::byte{1};
      cache.free(start);
    }
    ASSERT_EQ(blocks.size(), 7);
  }
}

TEST(BlockCache, ShrinksWhenSizesDo) {
  BlockCache cache(plenty);
  cache.free(cache.allocate(512 * kMiB));
  EXPECT_EQ(cache.kept_bytes(), 512 * kMiB);
  for (int i = 0; i < 1100; ++i) cache.free(cache.allocate(8 * kMiB));
  EXPECT_LE(cache.kept_bytes(), 28 * kMiB);
  EXPECT_GE(cache.kept_bytes(), 8 * kMiB);
}

TEST(BlockCache, KeepsAQuarterOfTheSpareMemoryAtMost) {
  BlockCache cache([] { return 400 * kMiB; });
  cache.free(cache.allocate(300 * kMiB));
  EXPECT_EQ(cache.kept_bytes(), 100 * kMiB);
}

TEST(SpareMemory, IsTheLeastOfTheMachineAndAllCgroupsAbove) {
  const TempFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto spare = [&] { return rig::detail::spare_memory(root / ""); };
  write("proc/meminfo", "MemTotal:  99 kB\nMemFree:   1 kB\nMemAvailable:   50 kB\n");
  EXPECT_EQ(spare(), 50 * 1024);

  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  write("sys/fs/cgroup/jobs/memory.max", "9000\n");
  write("sys/fs/cgroup/jobs/memory.current", "7000\n");
  write("sys/fs/cgroup/jobs/memory.stat", "anon 6000\ninactive_file 300\nactive_file 200\n");
  EXPECT_EQ(spare(), 2500);
  write("sys/fs/cgroup/jobs/mine/memory.high", "1000\n");
  EXPECT_EQ(spare(), 1000);

  // Version 1, in a container that has its own group at the mount.
  write("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3500\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n");
  EXPECT_EQ(spare(), 600);
}

TEST(UsableCores, KeepToTheQuotasOfBothVersionsOfCgroups) {
  const TempFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto cores = [&] { return rig::detail::usable_cores(root / ""); };
  const int all = cores();
  if (all == 1) GTEST_SKIP() << "no quota could lower one core";
  write("proc/self/cgroup", "6:cpuset:/x\n5:cpu,cpuacct:/slurm/job\n");
  write("sys/fs/cgroup/cpu/slurm/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/slurm/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cores(), all);
  write("sys/fs/cgroup/cpu/slurm/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(cores(), 1);

  write("proc/self/cgroup", "0::/pods/mine\n");
  write("sys/fs/cgroup/pods/cpu.max", "max 100000\n");
  EXPECT_EQ(cores(), all);
  write("sys/fs/cgroup/pods/mine/cpu.max", "100000 100000\n");
  EXPECT_EQ(cores(), 1);
}

}  // namespace
