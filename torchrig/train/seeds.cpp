#include "torchrig/train/seeds.h"

#include <cstdlib>
#include <cstring>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/distributed/job.h"
#include "torchrig/train/private_random.h"

namespace torchrig {
namespace {

std::atomic<int64_t> chosen_seed = -1;

// The CPU's generator, then each GPU's.
std::vector<at::Generator> default_generators() {
  std::vector<at::Generator> generators{at::detail::getDefaultCPUGenerator()};
  if (const auto type = at::accelerator::getAccelerator()) {
    for (at::DeviceIndex i = 0; i < at::accelerator::deviceCount(); ++i) {
      generators.push_back(at::globalContext().defaultGenerator({*type, i}));
    }
  }
  return generators;
}

// glibc's rand() draws from the table of random(), which setstate() hands out. The first word
// tells the table's size.
using RandTable = std::array<int32_t, 64>;

at::Tensor get_c_rand() {
  RandTable spare{};
  char* active = ::initstate(1, reinterpret_cast<char*>(spare.data()), sizeof spare);
  int32_t first = 0;
  std::memcpy(&first, active, sizeof first);
  constexpr std::array<int64_t, 5> kTableBytes{8, 32, 64, 128, 256};
  at::Tensor table = at::from_blob(active, {kTableBytes[first % 5]}, at::kByte).clone();
  ::setstate(active);
  return table;
}

void set_c_rand(const at::Tensor& table) {
  // setstate() writes to the table that it leaves, so two take turns.
  static std::array<RandTable, 2> tables;
  static size_t turn = 0;
  RandTable& next = tables[++turn % 2];
  const at::Tensor plain = detail::plain_cpu(table);
  std::memcpy(next.data(), plain.data_ptr(), std::min(plain.nbytes(), sizeof next));
  ::setstate(reinterpret_cast<char*>(next.data()));
}

}  // namespace

int64_t improve_reproducibility(int64_t seed, const SeedOptions& options) {
  if (seed < 0 || seed >= kSeedLimit) {
    detail::fail("The seed ", seed, " is out of range. Choose one from 0 to ", kSeedLimit - 1,
                 " (below 2^32 - 1024).");
  }
  const int rank = options.per_rank ? detail::read_launch_info().rank : 0;
  const uint64_t own = rank == 0 ? seed : detail::derive_seed(seed, rank) % kSeedLimit;
  auto generators = default_generators();
  for (size_t i = 0; i < generators.size(); ++i) {
    const std::scoped_lock lock(generators[i].mutex());
    generators[i].set_current_seed(i == 0 || options.one_device_seed ? own : own + i - 1);
  }
  std::srand(static_cast<unsigned>(own));
  random_engine().seed(own);
  at::globalContext().setBenchmarkCuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  if (options.deterministic) {
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);  // cuBLAS needs it for that.
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  chosen_seed = seed;
  return seed;
}

int64_t improve_reproducibility(const SeedOptions& options) {
  std::random_device entropy;
  int64_t seed = std::uniform_int_distribution<int64_t>(0, kSeedLimit - 1)(entropy);
  if (const auto job = detail::Job::for_call("improve_reproducibility() without a seed")) {
    job->broadcast("improve_reproducibility", at::from_blob(&seed, {1}, at::kLong), 0, true);
  }
  return improve_reproducibility(seed, options);
}

std::mt19937_64& random_engine() {
  if (auto* scope = detail::PrivateRandom::current()) return scope->engine();
  static std::mt19937_64 engine(std::random_device{}());
  return engine;
}

RandomState get_random_state() {
  RandomState state;
  for (at::Generator& generator : default_generators()) {
    const std::scoped_lock lock(generator.mutex());
    (state.cpu.defined() ? state.devices.emplace_back() : state.cpu) = generator.get_state();
  }
  // The standard gives an engine's state only as text.
  std::string text = detail::concat(random_engine());
  state.engine = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
  state.c_rand = get_c_rand();
  return state;
}

void set_random_state(const RandomState& state) {
  if (!state.cpu.defined() || !state.engine.defined() || !state.c_rand.defined()) {
    detail::fail("This RandomState is empty. Take one with get_random_state().");
  }
  auto generators = default_generators();
  for (size_t i = 0; i < std::min(generators.size(), state.devices.size() + 1); ++i) {
    const std::scoped_lock lock(generators[i].mutex());
    generators[i].set_state(i == 0 ? state.cpu : state.devices[i - 1]);
  }
  const at::Tensor text = detail::plain_cpu(state.engine);
  std::istringstream in(std::string(static_cast<const char*>(text.data_ptr()), text.nbytes()));
  in.imbue(std::locale::classic());
  in >> random_engine();
  set_c_rand(state.c_rand);
}

uint64_t detail::job_seed() {
  if (const int64_t seed = chosen_seed; seed >= 0) return seed;
  return at::detail::getDefaultCPUGenerator().current_seed();
}

}  // namespace torchrig
