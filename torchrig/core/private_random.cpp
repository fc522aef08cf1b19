#include "torchrig/core/private_random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace torchrig::detail {
namespace {

thread_local PrivateRandom* innermost_private_random = nullptr;

bool is_off_cpu(const c10::IValue& value) {
  if (value.isDevice()) return !value.toDevice().is_cpu();
  return value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu();
}

}  // namespace

// The output function of SplitMix64.
uint64_t derive_seed(uint64_t seed, uint64_t index) {
  uint64_t z = seed + ((index + 1) * 0x9e3779b97f4a7c15U);
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31U);
}

PrivateRandom::PrivateRandom(uint64_t seed)
    : seed_(seed), outer_(std::exchange(innermost_private_random, this)) {}

PrivateRandom::PrivateRandom(at::Generator generator, const std::mt19937_64& engine)
    : PrivateRandom(0) {
  generator_ = std::move(generator);
  engine_ = engine;
}

PrivateRandom::~PrivateRandom() {
  innermost_private_random = outer_;
}

PrivateRandom* PrivateRandom::current() {
  return innermost_private_random;
}

std::mt19937_64& PrivateRandom::engine() {
  return engine_ ? *engine_ : engine_.emplace(seed_);
}

at::Generator& PrivateRandom::generator() {
  return generator_ ? *generator_ : generator_.emplace(at::detail::createCPUGenerator(seed_));
}

void PrivateRandom::intercept(OperatorCall& call) {
  if (this != current() || !call.op().hasTag(at::Tag::nondeterministic_seeded) ||
      std::ranges::any_of(call.arguments(), is_off_cpu)) {
    call.proceed();
  } else if (const auto index = call.schema().argumentIndexWithName("generator")) {
    if (call.arguments()[*index].isNone()) call.arguments()[*index] = generator();
    call.proceed();
  } else {
    // Such as rand or dropout, which leave the drawing to an operator that takes a generator.
    call.proceed_watched_by(*this);
  }
}

}  // namespace torchrig::detail
