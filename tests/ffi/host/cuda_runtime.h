// As much of CUDA as the kernels on logits and drafts use before Hopper, on a CPU. Each thread of a
// block is a real thread, and blocks run one after another.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define __CUDA_ARCH_LIST__ 800
#define __device__
#define __global__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static
#define __clz std::countl_zero<unsigned>
#define __log2f log2f
#define __clzll __builtin_clzll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __popcll __builtin_popcountll
#define __uint_as_float std::bit_cast<float>
#define asm(...)

using std::max, std::min;

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1, unsigned = 1) : x(x), y(y) {}
};

struct float2 {
  float x, y;
};

struct float4 {
  float x, y, z, w;
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 gridDim;

inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rd(float a, float b) { return nextafterf(a + b, -INFINITY); }
inline float __fadd_ru(float a, float b) { return nextafterf(a + b, INFINITY); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline unsigned long long __float2ull_rn(float x) { return llrintf(x); }
inline unsigned long long __double2ull_ru(double x) { return ceil(x); }
auto __ldg(const auto* place) { return *place; }
auto atomicAdd(auto* place, auto x) { return std::atomic_ref(*place).fetch_add(x); }
auto atomicOr(auto* place, auto x) { return std::atomic_ref(*place).fetch_or(x); }

inline void __syncthreads() {
  static std::barrier block(256);
  block.arrive_and_wait();
}

inline int __syncthreads_count(bool vote) {
  static std::atomic<int> total;
  total += vote;
  __syncthreads();
  const int count = total;
  __syncthreads();
  total -= vote;
  return count;
}

// Returns what each lane of the warp brings.
inline std::vector<uint32_t> of_each_lane(uint32_t own) {
  static struct {
    std::barrier<> barrier{32};
    uint32_t values[32];
  } warps[8];
  auto& warp = warps[threadIdx.x / 32];
  warp.values[threadIdx.x % 32] = own;
  warp.barrier.arrive_and_wait();
  const std::vector<uint32_t> all(warp.values, warp.values + 32);
  warp.barrier.arrive_and_wait();
  return all;
}

template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(x);
  for (uint32_t& word : words) word = of_each_lane(word)[lane % 32];
  return std::bit_cast<T>(words);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T x, int bits) {
  return __shfl_sync(lanes, x, threadIdx.x ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned lanes, T x, unsigned distance) {
  return __shfl_sync(lanes, x, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = 0;
  for (uint32_t bit : of_each_lane(unsigned{vote} << threadIdx.x % 32)) votes |= bit;
  return votes;
}

inline unsigned __reduce_max_sync(unsigned, unsigned x) {
  return std::ranges::max(of_each_lane(x));
}

inline int __reduce_add_sync(unsigned, int x) {
  const auto all = of_each_lane(x);
  return std::reduce(all.begin(), all.end());
}

using cudaStream_t = struct NoStream*;

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(auto&&...) { return nullptr; }
};

enum cudaError_t { cudaSuccess };
enum { cudaFuncAttributeNonPortableClusterSizeAllowed, cudaLaunchAttributeClusterDimension };

struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 grid, block;
  int shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  int count;
};

inline const char* cudaGetErrorString(cudaError_t) { return ""; }
cudaError_t cudaFuncSetAttribute(auto...) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxPotentialClusterSize(auto...) { return cudaSuccess; }

cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, auto kernel, auto... arguments) {
  gridDim = config->grid;
  std::barrier end_of_block(config->block.x);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < config->block.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = thread;
      for (blockIdx = {0, 0}; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        end_of_block.arrive_and_wait();
      }
    });
  }
  return cudaSuccess;
}
