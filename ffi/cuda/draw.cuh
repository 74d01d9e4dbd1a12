// Drawing a token in proportion to its weight: first a segment, then a token in that.
//
// The order of every sum is fixed by the token ids alone, so neither timing nor the size of the
// team changes a result.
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

// The target of a `pick` at this fraction of the total.
struct Fraction {
  float uniform;

  __device__ float operator()(float total) const { return __fmul_rn(uniform, total); }
};

// The first entry with mass whose running sum passes `target_of(total)`, or else the last one with
// mass. Each thread of the block brings consecutive entries.
template <int kCount, class TargetOf>
__device__ Pick pick(const Values<kCount>& mass, TargetOf target_of) {
  constexpr uint32_t kEntries = kCount * kThreads;
  __shared__ float before_winner;
  float own = 0;
  for (float x : mass.at) own += x;
  const Scan<float> scan = block_scan(own);
  const float target = target_of(scan.total);

  uint32_t score = 0;  // Entries that pass rank above the others, and in reverse.
  float before = 0, sum = scan.before;
  for (int i = 0; i < kCount; ++i) {
    const uint32_t index = threadIdx.x * kCount + i;
    const uint32_t rank = sum + mass.at[i] > target ? 2 * kEntries - 1 - index : index;
    if (mass.at[i] > 0 && rank > score) {
      score = rank;
      before = sum;
    }
    sum += mass.at[i];
  }
  score = block_max(score);
  const int index = score < kEntries ? score : 2 * kEntries - 1 - score;
  if (threadIdx.x == index / kCount) before_winner = before;
  __syncthreads();
  return {index, before_winner, scan.total};
}

__device__ inline float& segment_sum(int segment) {
  __shared__ float sums[kSegment];
  return sums[segment];
}

__device__ inline float sum_over_warp(const Values<kPerLane>& x) {
  Values<kQuad> sum = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sum.at[i % kQuad] += x.at[i];
  return warp_sum((sum.at[0] + sum.at[1]) + (sum.at[2] + sum.at[3]));
}

// One block picks among the segments of a row of `size` tokens.
template <class MassOf>
__device__ Pick pick_segment(int size, MassOf mass_of, float uniform) {
  Values<kPerThread> mass;
  for (int i = 0; i < kPerThread; ++i) {
    const int segment = threadIdx.x * kPerThread + i;
    mass.at[i] = segment < segments_in(size) ? mass_of(segment) : 0;
  }
  return pick(mass, Fraction{uniform});
}

// The whole team sums the segments, and every block picks the same one. A thread that knows its
// own weights to be zero says so by `has_mass`, and reads nothing.
template <class Weights>
__device__ Pick sum_and_pick_segment(const Weights& weights, bool has_mass, float uniform,
                                     team::Mailbox& mailbox) {
  for_own_segments(weights.size, [&](int first) {
    Values<kPerLane> x = {};
    if (has_mass) x = weights.template load<kPerLane>(first);
    team::broadcast(mailbox, segment_sum(first / kSegment), sum_over_warp(x));
  });
  mailbox.receive(segments_in(weights.size) * sizeof(float));
  return pick_segment(weights.size, [](int segment) { return segment_sum(segment); }, uniform);
}

// One block picks a token in `segment`.
template <class Weights, class TargetOf>
__device__ int pick_token(const Weights& weights, int segment, TargetOf target_of) {
  const int start = segment * kSegment;
  const auto mass = weights.template load<kPerThread>(start + threadIdx.x * kPerThread);
  return start + pick(mass, target_of).index;
}
