// The first pass over a row of logits, and for most rows the only one. It leaves the team's leader
// with each thread's maximum and, if the settings need it, each segment's mass.
#pragma once

#include "draw.cuh"
#include "team.cuh"
#include "weights.cuh"

// In the leader: the largest logit that this thread's counterpart in block `rank` read.
__device__ inline float& maximum_in(int rank) {
  __shared__ float maxima[team::kPortableSize][kThreads];
  return maxima[rank][threadIdx.x];
}

// In the leader: the logit that `segment_sum` is relative to.
__device__ inline float& segment_best(int segment) {
  __shared__ float maxima[kSegment];
  return maxima[segment];
}

// Returns the largest of this thread's logits.
template <class T>
__device__ float survey(const Row<const T>& row, const Settings& settings, team::Mailbox& mailbox) {
  const bool sums = settings.needs_whole_mass();
  float own_max = -INFINITY;
  mailbox.await_team();
  for_own_segments(row.size, [&](int first) {
    const Values<kPerLane> x = row.template load<kPerLane>(first);
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) largest = fmaxf(largest, x.at[i]);
    own_max = fmaxf(own_max, largest);
    if (!sums) return;

    const float best = value_of(__reduce_max_sync(kAllLanes, key_of(largest)));
    const float sum = sum_over_warp(Weigh::unfiltered(best, settings.scale)(x));
    if (lane_index() > 0) return;
    mailbox.send(team::kLeader, segment_best(first / kSegment), best);
    mailbox.send(team::kLeader, segment_sum(first / kSegment), sum);
  });
  mailbox.send(team::kLeader, maximum_in(team::rank()), own_max);
  if (team::rank() == team::kLeader) {
    mailbox.receive((team::size() * kThreads + sums * 2 * segments_in(row.size)) * sizeof(float));
  }
  return own_max;
}

// The largest of the maxima that this thread holds, of those below `limit`.
__device__ inline uint32_t surveyed_key_below(uint32_t limit) {
  uint32_t largest = 0;
#pragma unroll
  for (int rank = 0; rank < team::kPortableSize; ++rank) {
    const uint32_t key = rank < team::size() ? key_of(maximum_in(rank)) : 0;
    if (key < limit) largest = max(largest, key);
  }
  return largest;
}

__device__ inline float surveyed_best() {
  const float best = value_of(block_max(surveyed_key_below(UINT32_MAX)));
  __syncthreads();
  return best;
}

// A value that at least `count` logits reach, and usually few more. Failing that, the lowest.
__device__ inline float surveyed_floor(int count, float best) {
  // Each thread vouches for `depth` logits. It takes at most half of them, if their maxima suffice.
  const int depth = min((2 * count + kThreads - 1) / kThreads, team::size());
  const int wanted = (count + depth - 1) / depth;
  uint32_t own = UINT32_MAX;
#pragma unroll 1
  for (int i = 0; i < depth; ++i) own = surveyed_key_below(own);
  if (wanted > kThreads) return -FLT_MAX;

  constexpr int kCloseEnough = 8;
  uint32_t low = max(~block_max(~own), key_of(-FLT_MAX)), high = key_of(best);
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    const int reached = __syncthreads_count(own >= middle);
    if (reached < wanted) {
      high = middle - 1;
    } else {
      low = middle;
      if (reached <= wanted + kCloseEnough) break;
    }
  }
  return value_of(low);
}
