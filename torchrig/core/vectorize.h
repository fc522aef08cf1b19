#pragma once

// Compiles a function for AVX2 as well, to be picked at load time. Other processors use their
// baseline vectors. FMA stays off, so that the results do not depend on the pick.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define TORCHRIG_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define TORCHRIG_WIDE_VECTORS
#endif
