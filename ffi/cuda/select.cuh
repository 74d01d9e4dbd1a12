// Finding a threshold without sorting: a radix select over the keys of a row, by its whole team.
#pragma once

#include <cstdint>

#include "row.cuh"
#include "team.cuh"

// An integer, so that sums do not depend on the order of the atomics.
using Mass = unsigned long long;

struct KeyRange {
  uint32_t low, high;

  __device__ bool contains(uint32_t key) const { return key - low <= high - low; }
};

// Masses by bin. A block tallies its own, and adds them to the leader's for all to read.
class Histogram {
 public:
  static constexpr int kBits = 8;
  static constexpr int kBins = 1 << kBits;
  static_assert(kBins == kThreads);

  // It can be used after the next `team::sync`.
  __device__ Histogram() {
    bins().own[threadIdx.x] = 0;
    for (auto& merged : bins().merged) merged[threadIdx.x] = 0;
  }

  // Shared memory has no 64-bit add but a compare-and-swap loop, so this carries by hand.
  __device__ void add(int bin, Mass mass) const {
    uint32_t* words = reinterpret_cast<uint32_t*>(&bins().own[bin]);
    const uint32_t low = mass;
    const uint32_t high = (mass + atomicAdd(&words[0], low)) >> 32;
    if (high) atomicAdd(&words[1], high);
  }

  // The team's mass in this thread's bin. The histogram is then empty.
  __device__ Mass collect() {
    const int bin = threadIdx.x;
    Mass* merged = team::in_block(team::kLeader, bins().merged[round_]);
    __syncthreads();
    if (bins().own[bin]) {
      atomicAdd(&merged[bin], bins().own[bin]);
      bins().own[bin] = 0;
    }
    team::sync();
    // Of three buffers, one is being read, one may be added to already, and one is free to clear.
    bins().merged[(round_ + 2) % 3][bin] = 0;
    round_ = (round_ + 1) % 3;
    return merged[bin];
  }

 private:
  struct Bins {
    Mass own[kBins];
    Mass merged[3][kBins];
  };

  __device__ static Bins& bins() {
    __shared__ Bins shared;
    return shared;
  }

  int round_ = 0;
};

// A ring of a thread's latest keys that were in range. While it holds all of them, no pass has to
// read the row again.
struct Recent {
  static constexpr int kCapacity = 16;

  int count = kCapacity;

  __device__ bool is_whole() const { return count < kCapacity; }

  __device__ uint32_t& operator[](int i) const {
    __shared__ uint32_t keys[kCapacity][kThreads];
    return keys[i & (kCapacity - 1)][threadIdx.x];
  }
};

// A key that cuts off the fewest of the highest keys in `range` whose mass reaches the goal. Equal
// keys stay together. `Order` has:
//
//   key(x)       never smaller for a larger x;
//   mass(key)    at least 1, and never smaller for a larger key;
//   goal(total)  from 1 to the total mass in the range, which must not be empty.
//
// `own_max` is the largest of this thread's values.
template <class T, class Order>
__device__ uint32_t select(const Row<T>& row, float own_max, const Order& order, KeyRange range,
                           Histogram& histogram) {
  struct Boundary {
    KeyRange range;
    Mass goal;
    bool is_found;
  };
  __shared__ Boundary boundary;

  Recent recent;
  Mass goal = 0;
#pragma unroll 1
  for (int pass = 0; pass < 32 / Histogram::kBits; ++pass) {
    const int shift = max(32 - __clz(range.high - range.low) - Histogram::kBits, 0);
    const auto tally_from = [&](int start) {
#pragma unroll 1
      for (int i = start; i < recent.count; ++i) {
        const uint32_t key = recent[i];
        if (range.contains(key)) histogram.add((range.high - key) >> shift, order.mass(key));
      }
    };
    if (recent.is_whole()) {
      tally_from(0);
    } else if (order.key(own_max) >= range.low) {
      recent.count = 0;
      for_own_segments(row.size, [&](int first) {
        const Values<kPerLane> x = row.template load<kPerLane>(first);
#pragma unroll
        for (int part = 0; part < kPerLane; part += Recent::kCapacity) {
          const int start = recent.count;
#pragma unroll
          for (int i = part; i < part + Recent::kCapacity; ++i) {
            const uint32_t key = order.key(x.at[i]);
            recent[recent.count] = key;
            recent.count += range.contains(key);
          }
          tally_from(start);
        }
      });
    }

    const Mass mass = histogram.collect();
    const Scan<Mass> higher = block_scan(mass);
    if (pass == 0) goal = order.goal(higher.total);
    if (higher.before < goal && goal <= higher.before + mass) {
      const uint32_t high = range.high - (threadIdx.x << shift);
      const uint32_t low = high - min(high - range.low, (1u << shift) - 1);
      const Mass rest = goal - higher.before;
      const bool needs_whole_bin = mass < rest + order.mass(low);
      boundary = {{low, high}, rest, needs_whole_bin || low == high};
    }
    __syncthreads();
    range = boundary.range;
    goal = boundary.goal;
    if (boundary.is_found) break;
  }
  return range.low;
}
