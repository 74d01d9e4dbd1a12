// A row of the vocabulary, in segments that a warp reads at once.
#pragma once

#include <cmath>
#include <cstdint>

#include "team.cuh"

constexpr int kSegment = 1024;  // As in references/sampling.py.
constexpr int kMaxVocabulary = kSegment * kSegment;
constexpr int kQuad = 4;
constexpr int kPerLane = kSegment / kWarpSize;

// cuda_fp16.h and cuda_bf16.h need headers that JAX's CUDA wheels leave out.
struct Bfloat16 {
  uint16_t bits;

  __device__ operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

template <int kCount>
struct Values {
  float at[kCount];
};

// Where a thread's value `i` lies after its first. A warp reads consecutive quads.
__device__ constexpr int offset_of(unsigned i) { return i / kQuad * kQuad * kWarpSize + i % kQuad; }

// Four elements, as the words that one load brings.
template <class T>
struct alignas(kQuad * sizeof(T)) QuadOf {
  uint32_t words[sizeof(T)];

  __device__ static QuadOf of_nans() {
    QuadOf quad;
    for (uint32_t& word : quad.words) word = UINT32_MAX;
    return quad;
  }

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return T{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)};
    }
  }
};

template <class T>
struct Row {
  using Quad = QuadOf<T>;

  T* data;
  int size;

  __device__ bool is_in_quads() const {
    return size % kQuad == 0 && reinterpret_cast<uintptr_t>(data) % sizeof(Quad) == 0;
  }

  // Past the end of the row it gives NaN, which counts as no mass. Every load is issued before
  // any is waited for.
  template <int kCount>
  __device__ Values<kCount> load(int first) const {
    const T* own = data + first;
    const int left = size - first;
    Values<kCount> x;
    if (is_in_quads()) {
      Quad quads[kCount / kQuad];
#pragma unroll
      for (int i = 0; i < kCount; i += kQuad) {
        const Quad* quad = reinterpret_cast<const Quad*>(own + offset_of(i));
        quads[i / kQuad] = offset_of(i) < left ? *quad : Quad::of_nans();
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) x.at[i] = quads[i / kQuad][i % kQuad];
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x.at[i] = offset_of(i) < left ? own[offset_of(i)] : NAN;
    }
    return x;
  }

  template <int kCount>
  __device__ void store(int first, const Values<kCount>& x) const {
    T* own = data + first;
    const int left = size - first;
    if (is_in_quads()) {
#pragma unroll
      for (int i = 0; i < kCount; i += kQuad) {
        const float4 quad = {x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]};
        if (offset_of(i) < left) *reinterpret_cast<float4*>(own + offset_of(i)) = quad;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (offset_of(i) < left) own[offset_of(i)] = x.at[i];
      }
    }
  }
};

__host__ __device__ inline int segments_in(int size) { return (size + kSegment - 1) / kSegment; }

// Segments are dealt to the team's warps in turn. This is where this thread starts, or its
// counterpart in another block.
__device__ inline int first_token_of(int rank) {
  return (rank * kWarps + warp_index()) * kSegment + lane_index() * kQuad;
}

// Calls `visit(first)` for each of this warp's segments, with the thread's first token in it.
// A pass that goes backwards starts on what the last left in L2.
template <class Visit>
__device__ void for_own_segments(int size, Visit visit, bool is_backwards = false) {
  const unsigned end = segments_in(size) * kSegment, stride = team::warps() * kSegment;
  unsigned first = first_token_of(team::rank());
  if (is_backwards && first < end) first += (end - 1 - first) / stride * stride;
#pragma unroll 1
  for (; first < end; first += is_backwards ? -stride : stride) visit(static_cast<int>(first));
}

// The largest team of at most `most` blocks in which most warps have a segment.
inline int team_for(int size, int most) {
  int blocks = team::kMinSize;
  while (2 * blocks <= most && blocks * kWarps < segments_in(size)) blocks *= 2;
  return blocks;
}
