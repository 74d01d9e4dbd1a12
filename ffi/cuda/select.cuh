// Finding a threshold without sorting: a radix select over the keys of a row, by its whole team.
#pragma once

#include <cstdint>

#include "row.cuh"
#include "team.cuh"

// An integer, so that sums do not depend on the order of the atomics.
using Mass = unsigned long long;

template <class T>
struct Range {
  T low, high;

  __device__ bool contains(T x) const { return (x >= low) & (x <= high); }
};

// Masses by bin, one bin to a thread. A block tallies its own, and adds them to the leader's.
class Histogram {
 public:
  static constexpr int kBits = 8;
  static_assert(1 << kBits == kThreads);

  // It can be used after the next `team::sync`.
  __device__ Histogram() {
    bins().merged[threadIdx.x] = bins().low[threadIdx.x] = bins().high[threadIdx.x] = 0;
  }

  // Shared memory adds 64 bits only by compare-and-swap, so this carries by hand.
  template <int kCount>
  __device__ void add(const int (&bin)[kCount], const Mass (&mass)[kCount]) const {
    uint32_t high[kCount], any = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = (mass[i] + atomicAdd(&bins().low[bin[i]], static_cast<uint32_t>(mass[i]))) >> 32;
      any |= high[i];
    }
    if (!any) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(&bins().high[bin[i]], high[i]);
  }

  // Gives the leader the team's mass in this thread's bin. The histogram is then empty.
  __device__ Mass collect(team::Mailbox& mailbox) const {
    const int bin = threadIdx.x;
    __syncthreads();
    Mass mass = Mass{bins().high[bin]} << 32 | bins().low[bin];
    bins().low[bin] = bins().high[bin] = 0;
    if (team::rank() != team::kLeader) {
      mailbox.add(team::kLeader, bins().merged[bin], mass);
      return 0;
    }
    mailbox.receive((team::size() - 1) * kThreads * sizeof(Mass));
    mass += bins().merged[bin];
    bins().merged[bin] = 0;
    return mass;
  }

 private:
  struct Bins {
    uint32_t low[kThreads], high[kThreads];
    Mass merged[kThreads];
  };

  __device__ static Bins& bins() {
    __shared__ Bins shared;
    return shared;
  }
};

// A ring of a thread's latest values that were in range. While it holds all of them, no pass has
// to read the row again.
struct Recent {
  static constexpr int kCapacity = 16;

  int count = kCapacity;

  __device__ bool is_whole() const { return count < kCapacity; }

  __device__ float& operator[](int i) const {
    __shared__ float values[kCapacity][kThreads];
    return values[i & (kCapacity - 1)][threadIdx.x];
  }
};

// One pass of `select`. Its bins split `keys` evenly, from the top down.
template <class Order>
struct Pass {
  const Order& order;
  const Histogram& histogram;
  Range<uint32_t> keys;

  __device__ int shift() const {
    return max(32 - __clz(keys.high - keys.low) - Histogram::kBits, 0);
  }

  __device__ Range<uint32_t> keys_of_bin(int bin) const {
    const uint32_t high = keys.high - (bin << shift());
    return {high - min(high - keys.low, (1u << shift()) - 1), high};
  }

  // A few at a time and without a branch, so that the atomics overlap.
  __device__ void tally(const Recent& recent, int start) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (; start < recent.count; start += kAtOnce) {
      int bin[kAtOnce];
      Mass mass[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t key = order.key(start + i < recent.count ? recent[start + i] : NAN);
        bin[i] = keys.contains(key) ? (keys.high - key) >> shift() : lane_index();
        mass[i] = keys.contains(key) ? order.mass(key) : 0;
      }
      histogram.add(bin, mass);
    }
  }

  template <class T>
  __device__ void tally(const Row<T>& row, float own_max, Recent& recent, bool is_backwards) const {
    if (recent.is_whole()) return tally(recent, 0);
    const Range<float> values = order.values_around(keys);
    recent.count = 0;
    if (own_max < values.low) return;
    for_own_segments(
        row.size,
        [&](int first) {
          const Values<kPerLane> x = row.template load<kPerLane>(first);
#pragma unroll
          for (int part = 0; part < kPerLane; part += Recent::kCapacity) {
            const int start = recent.count;
#pragma unroll
            for (int i = part; i < part + Recent::kCapacity; ++i) {
              recent[recent.count] = x.at[i];
              recent.count += values.contains(x.at[i]);
            }
            tally(recent, start);
          }
        },
        is_backwards);
  }
};

// A key that cuts off the fewest of the highest `keys` whose mass reaches the goal. Equal keys stay
// together. `own_max` is the largest of this thread's values, and `Order` has:
//
//   key(x)               never smaller for a larger x, and below `keys` for NaN;
//   values_around(keys)  a range that holds at least the values with those keys;
//   mass(key)            never smaller for a larger key;
//   goal(total)          from 1 to the total mass in `keys`, which must not be 0.
//
// It leaves `recent` as its first pass did, for a later search among the same values.
template <class T, class Order>
__device__ uint32_t select(const Row<T>& row, float own_max, const Order& order,
                           Range<uint32_t> keys, const Histogram& histogram, Recent& recent,
                           team::Mailbox& mailbox) {
  struct Boundary {
    Range<uint32_t> keys;
    int is_found;
  };
  __shared__ Boundary boundary;
  __shared__ Mass rest;  // Of the goal. Only the leader knows it.

  Recent narrowed = recent;
#pragma unroll 1
  for (int round = 0; round < 32 / Histogram::kBits; ++round) {
    const Pass<Order> pass = {order, histogram, keys};
    pass.tally(row, own_max, narrowed, round % 2 == 0);
    if (round == 0) recent = narrowed;
    const Mass mass = histogram.collect(mailbox);
    if (team::rank() == team::kLeader) {
      Mass goal = rest;
      const Scan<Mass> higher = block_scan(mass);
      if (round == 0) goal = order.goal(higher.total);
      if (higher.before < goal && goal <= higher.before + mass) {
        const Range<uint32_t> bin = pass.keys_of_bin(threadIdx.x);
        rest = goal - higher.before;
        boundary = {bin, mass < rest + order.mass(bin.low) || bin.low == bin.high};
      }
      __syncthreads();
      if (threadIdx.x > 0 && threadIdx.x < team::size())
        mailbox.send(threadIdx.x, boundary, boundary);
    } else {
      mailbox.receive(sizeof(Boundary));
    }
    keys = boundary.keys;
    if (boundary.is_found) break;
  }
  return keys.low;
}
