// JAX's default random numbers: 20 rounds of Threefry-2x32 (Salmon et al., 2011) on a counter.
#pragma once

#include <cstdint>

// Element `index` of `jax.random.uniform` in f32, for the key with these two words.
__device__ inline float uniform_of(uint32_t high, uint32_t low, uint32_t index) {
  const uint32_t keys[3] = {high, low, high ^ low ^ 0x1BD11BDA};
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  uint32_t a = keys[0], b = index + keys[1];
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bits = kRotations[(group - 1) % 2][i];
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[group % 3];
    b += keys[(group + 1) % 3] + group;
  }
  return __uint_as_float((a ^ b) >> 9 | 0x3F800000) - 1;
}
