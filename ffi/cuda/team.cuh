// The blocks that share a row, and the sums and maxima of their threads.
//
// A grid is `rows` by `team::size()`. From Hopper on a team is a cluster, whose blocks write to
// each other's shared memory. Before that it is a single block.
#pragma once

#include <cstdint>

#ifndef THREADS
#define THREADS 256
#endif
#ifndef MIN_BLOCKS
#define MIN_BLOCKS 4
#endif

constexpr int kWarpSize = 32;
constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

namespace team {

#if __CUDA_ARCH_LIST__ >= 900
constexpr int kMaxSize = 16;

// `announce` and then `await` make sure that every block has started, before any is written to.
__device__ inline void announce() { __cluster_barrier_arrive_relaxed(); }
__device__ inline void await() { __cluster_barrier_wait(); }

__device__ inline void sync() {
#ifdef LIGHT
  __threadfence_block();
  __cluster_barrier_arrive_relaxed();
#else
  __cluster_barrier_arrive();
#endif
  __cluster_barrier_wait();
}

template <class T>
__device__ T& in_block(int rank, T& shared) {
  return *static_cast<T*>(__cluster_map_shared_rank(&shared, rank));
}
#else
constexpr int kMaxSize = 1;

__device__ inline void announce() {}
__device__ inline void await() {}
__device__ inline void sync() { __syncthreads(); }

template <class T>
__device__ T& in_block(int, T& shared) {
  return shared;
}
#endif

__device__ inline int64_t row() { return blockIdx.x; }
__device__ inline int rank() { return blockIdx.y; }
__device__ inline int size() { return gridDim.y; }
__device__ inline int warp() { return rank() * kWarps + warp_index(); }
__device__ inline int warps() { return size() * kWarps; }

// A whole warp writes `value` to `shared` in every block. It can be read after the next `sync`.
template <class T>
__device__ void broadcast(T& shared, T value) {
  if (lane_index() < size()) in_block(lane_index(), shared) = value;
}

}  // namespace team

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
