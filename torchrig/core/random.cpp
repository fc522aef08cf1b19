#include "torchrig/core/random.h"

#include <cstdlib>
#include <cstring>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>

#include "torchrig/core/accelerator.h"
#include "torchrig/core/private_random.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig {
namespace {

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
  // setstate() writes to the table that it leaves, so two alternate.
  static std::array<RandTable, 2> tables;
  static size_t calls = 0;
  RandTable& next = tables[++calls % 2];
  const at::Tensor plain = detail::plain_cpu(table);
  std::memcpy(next.data(), plain.data_ptr(), std::min(plain.nbytes(), sizeof next));
  ::setstate(reinterpret_cast<char*>(next.data()));
}

}  // namespace

std::vector<at::Generator> detail::default_generators() {
  std::vector<at::Generator> generators{at::detail::getDefaultCPUGenerator()};
  if (const auto type = at::accelerator::getAccelerator()) {
    for (at::DeviceIndex i = 0; i < detail::accelerator_count(); ++i) {
      generators.push_back(at::globalContext().defaultGenerator({*type, i}));
    }
  }
  return generators;
}

std::mt19937_64& random_engine() {
  if (auto* scope = detail::PrivateRandom::current()) return scope->engine();
  static std::mt19937_64 engine(std::random_device{}());
  return engine;
}

RandomState get_random_state() {
  RandomState state;
  for (at::Generator& generator : detail::default_generators()) {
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
  auto generators = detail::default_generators();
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

}  // namespace torchrig
