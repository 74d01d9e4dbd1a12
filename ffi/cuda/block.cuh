// Sums and maxima over the threads of a block.
#pragma once

#include <cstdint>

constexpr int kWarpSize = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

__device__ inline float warp_sum(float x) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// A call must be parted from the next by a barrier. So must one of `block_scan`.
__device__ inline uint32_t block_max(uint32_t x) {
  __shared__ uint32_t of_warp[kWarps];
  x = __reduce_max_sync(kAllLanes, x);
  if (lane_index() == 0) of_warp[warp_index()] = x;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warp[lane_index() % kWarps]);
}

template <class T>
struct Scan {
  T before;  // The sum over the threads before this one.
  T total;
};

template <class T>
__device__ Scan<T> block_scan(T x) {
  __shared__ T of_warp[kWarps];
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += earlier;
  }
  if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = x;
  const T previous = __shfl_up_sync(kAllLanes, x, 1);
  __syncthreads();

  Scan<T> scan = {lane_index() > 0 ? previous : 0, 0};
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == warp_index()) scan.before += scan.total;
    scan.total += of_warp[warp];
  }
  return scan;
}
