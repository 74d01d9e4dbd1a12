// Drawing a token in proportion to its weight: first a segment, then a token in that.
//
// The order of every sum is fixed by the token ids alone. So a row's result depends neither on
// timing nor on the size of its team, which follows the batch.
//
// `Weights` is anything with the `size` and the `load` of a `Row`, whose values are at least 0.
#pragma once

#include "row.cuh"
#include "team.cuh"

constexpr int kPerThread = kSegment / kThreads;

struct Pick {
  int index;     // 0 if there is no mass.
  float before;  // The mass before it.
  float total;
};

// The first entry with mass whose running sum passes `target_of(total)`, or else the last one with
// mass. Each thread of the block brings consecutive entries.
template <class TargetOf>
__device__ Pick pick(const Values<kPerThread>& mass, TargetOf target_of) {
  __shared__ float before_winner;
  float own = 0;
  for (float x : mass.at) own += x;
  const Scan<float> scan = block_scan(own);
  const float target = target_of(scan.total);

  uint32_t score = 0;  // Entries that pass rank above the others, and in reverse.
  float before = 0, sum = scan.before;
  for (int i = 0; i < kPerThread; ++i) {
    const uint32_t index = threadIdx.x * kPerThread + i;
    const uint32_t rank = sum + mass.at[i] > target ? 2 * kSegment - 1 - index : index;
    if (mass.at[i] > 0 && rank > score) score = rank, before = sum;
    sum += mass.at[i];
  }
  score = block_max(score);
  const int index = score < kSegment ? score : 2 * kSegment - 1 - score;
  if (threadIdx.x == index / kPerThread) before_winner = before;
  __syncthreads();
  return {index, before_winner, scan.total};
}

// The whole team sums the segments, and every block picks the same one. A thread that knows its
// own weights to be zero says so by `has_mass`, and reads nothing.
template <class Weights>
__device__ Pick pick_segment(const Weights& weights, bool has_mass, float uniform) {
  __shared__ float sums[kSegment];
  for_own_segments(weights.size, [&](int first) {
    Values<kQuad> sum = {};
    if (has_mass) {
      const Values<kPerLane> x = weights.template load<kPerLane>(first);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) sum.at[i % kQuad] += x.at[i];
    }
    const float own = (sum.at[0] + sum.at[1]) + (sum.at[2] + sum.at[3]);
    team::broadcast(sums[first / kSegment], warp_sum(own));
  });
  team::sync();

  Values<kPerThread> mass;
  for (int i = 0; i < kPerThread; ++i) {
    const int segment = threadIdx.x * kPerThread + i;
    mass.at[i] = segment < segments_in(weights.size) ? sums[segment] : 0;
  }
  return pick(mass, [&](float total) { return __fmul_rn(uniform, total); });
}

// One block picks a token in `segment`.
template <class Weights, class TargetOf>
__device__ int pick_token(const Weights& weights, int segment, TargetOf target_of) {
  const int start = segment * kSegment;
#if THREADS == 256
  const auto mass = weights.template load<kPerThread>(start + threadIdx.x * kPerThread);
#else
  const auto q = weights.template load<4>(start + threadIdx.x / 2 * 4);
  const Values<2> mass = {threadIdx.x % 2 ? q.at[2] : q.at[0], threadIdx.x % 2 ? q.at[3] : q.at[1]};
#endif
  return start + pick(mass, target_of).index;
}
