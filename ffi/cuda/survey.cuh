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

__device__ inline float largest_of(const Values<kPerLane>& x) {
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) largest = fmaxf(largest, x.at[i]);
  return largest;
}

// A warp sends the leader two floats for a segment: its best logit, and its mass relative to that.
__device__ inline void send_mass(const Values<kPerLane>& x, float largest, int segment, float scale,
                                 const team::Mailbox& mailbox) {
  const float best = value_of(__reduce_max_sync(kAllLanes, key_of(largest)));
  const float sum = sum_over_warp(Weigh::unfiltered(best, scale)(x));
  if (lane_index() > 0) return;
  mailbox.send(team::kLeader, segment_best(segment), best);
  mailbox.send(team::kLeader, segment_sum(segment), sum);
}

// Something more to gather on the way. `send` returns how many bytes the whole team sends.
struct NoTally {
  __device__ void see(const Values<kPerLane>&) {}
  __device__ int send(const team::Mailbox&) const { return 0; }
};

// Returns the largest of this thread's logits.
template <class T, class Tally>
__device__ float survey(const Row<const T>& row, const Settings& settings, team::Mailbox& mailbox,
                        Tally&& tally) {
  const bool sums = settings.needs_whole_mass();
  float own_max = -INFINITY;
  mailbox.await_team();
  for_own_segments(row.size, [&](int first) {
    const Values<kPerLane> x = row.template load<kPerLane>(first);
    tally.see(x);
    const float largest = largest_of(x);
    own_max = fmaxf(own_max, largest);
    if (sums) send_mass(x, largest, first / kSegment, settings.scale, mailbox);
  });
  mailbox.send(team::kLeader, maximum_in(team::rank()), own_max);
  const int floats = team::size() * kThreads + sums * 2 * segments_in(row.size);
  const int bytes = floats * sizeof(float) + tally.send(mailbox);
  if (team::rank() == team::kLeader) mailbox.receive(bytes);
  return own_max;
}

// A leader's thread's share of the survey: the maxima of its counterparts in each block.
struct Maxima {
  float in_block[team::kPortableSize];
  float own_best = -INFINITY;

  __device__ Maxima() {
#pragma unroll
    for (int rank = 0; rank < team::kPortableSize; ++rank) {
      const float x = maximum_in(min(rank, team::size() - 1));
      in_block[rank] = rank < team::size() ? x : -INFINITY;
      own_best = fmaxf(own_best, x);
    }
  }

  __device__ float best() const {
    const float best = value_of(block_max(key_of(own_best)));
    __syncthreads();
    return best;
  }

  // A value that at least `count` logits reach, and usually few more. Failing that, the lowest.
  __device__ float floor(int count, float best) const {
    // Each thread vouches for as many logits as it takes for half of the threads to be enough.
    float vouched = own_best;
    int wanted = count;
#pragma unroll 1
    for (int depth = 2; wanted > kThreads / 2 && depth <= team::size(); ++depth) {
      float next = -INFINITY;
      for (float x : in_block) next = fmaxf(next, x < vouched ? x : -INFINITY);
      vouched = next;
      wanted = (count + depth - 1) / depth;
    }
    if (wanted > kThreads) return -FLT_MAX;

    constexpr int kCloseEnough = 8;
    const uint32_t own = key_of(vouched);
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
};
