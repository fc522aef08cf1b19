#include "torchrig/core/private_random.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/streams.h"

namespace torchrig::detail {
namespace {

thread_local PrivateRandom* innermost_private_random = nullptr;

at::Device device_of_call(const OperatorCall& call) {
  std::optional<at::Device> device;
  for (const c10::IValue& value : call.arguments()) {
    // A device that is asked for comes last, and wins.
    if (value.isDevice()) device = value.toDevice();
    if (value.isTensor() && value.toTensor().defined() && (!device || device->is_cpu()))
      device = value.toTensor().device();
  }
  return device && has_streams(*device) ? current_stream(*device).device()
                                        : device.value_or(at::kCPU);
}

}  // namespace

// The output function of SplitMix64.
uint64_t derive_seed(uint64_t seed, uint64_t index) {
  uint64_t z = seed + ((index + 1) * 0x9e3779b97f4a7c15U);
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31U);
}

PrivateRandom::State PrivateRandom::State::clone() const {
  State copy = *this;
  for (at::Generator& generator : copy.generators) {
    const at::Generator shared = generator;
    const std::scoped_lock lock(generator.mutex());
    generator = shared.clone();
  }
  return copy;
}

PrivateRandom::PrivateRandom(State state)
    : state_(std::move(state)), outer_(std::exchange(innermost_private_random, this)) {}

PrivateRandom::~PrivateRandom() {
  innermost_private_random = outer_;
}

PrivateRandom* PrivateRandom::current() {
  return innermost_private_random;
}

std::mt19937_64& PrivateRandom::engine() {
  return state_.engine ? *state_.engine : state_.engine.emplace(state_.seed);
}

at::Generator PrivateRandom::generator(at::Device device) {
  const auto found = std::ranges::find(state_.generators, device, &at::Generator::device);
  if (found != state_.generators.end()) return *found;
  if (device.is_cpu())
    return state_.generators.emplace_back(at::detail::createCPUGenerator(state_.seed));
  at::Generator made = at::globalContext()
                           .getAcceleratorHooksInterface(device.type())
                           .getNewGenerator(device.index());
  made.set_current_seed(state_.seed);
  return state_.generators.emplace_back(made);
}

void PrivateRandom::intercept(OperatorCall& call) {
  static const auto dropout = c10::Dispatcher::singleton().findSchemaOrThrow("aten::dropout", "");
  if (this != current() || !call.op().hasTag(at::Tag::nondeterministic_seeded))
    return call.proceed();
  const at::Device device = device_of_call(call);
  if (!device.is_cpu() && !has_streams(device)) return call.proceed();
  const auto values = call.arguments();
  if (const auto index = call.schema().argumentIndexWithName("generator")) {
    if (values[*index].isNone()) values[*index] = generator(device);
    return call.proceed();
  }
  // (input, p, train). A device's kernel for it takes no generator, but has a twin that does.
  static const auto twin = c10::Dispatcher::singleton().findSchema({"aten::_fused_dropout", ""});
  if (call.op() == dropout && twin && values[2].toBool() && values[1].toDouble() > 0 &&
      values[1].toDouble() < 1 && values[0].toTensor().numel() > 0 &&
      twin->hasKernelForDispatchKey(values[0].toTensor().options().computeDispatchKey())) {
    torch::jit::Stack stack{values[0], 1 - values[1].toDouble(), generator(device)};
    twin->callBoxed(stack);
    return call.finish(stack[0]);
  }
  // Such as rand, which leaves the drawing to an operator that takes a generator.
  call.proceed_watched_by(*this);
}

}  // namespace torchrig::detail
