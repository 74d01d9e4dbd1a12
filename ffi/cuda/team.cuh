// The blocks that share a row. A grid is `rows` by `team::size()`.
//
// From Hopper on a team is a cluster, whose blocks write to each other's shared memory. Before
// that it is a single block.
#pragma once

#include <cstdint>
#include <cstring>

#include "block.cuh"

namespace team {

constexpr int kLeader = 0;

__device__ inline int64_t row() { return blockIdx.x; }
__device__ inline int rank() { return blockIdx.y; }
__device__ inline int size() { return gridDim.y; }
__device__ inline int warp() { return rank() * kWarps + warp_index(); }
__device__ inline int warps() { return size() * kWarps; }

#if __CUDA_ARCH_LIST__ >= 900

constexpr int kMinSize = 2;  // `st.async` is an illegal instruction outside a cluster.
constexpr int kPortableSize = 8;

__device__ inline void sync() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

// Stores to other blocks, for which the receiver waits by counting bytes. That spares the fence in
// `sync`, which takes half a microsecond. A block must have received one round of stores before
// any of the next is sent to it.
class Mailbox {
 public:
  __device__ Mailbox() {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier()) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    __cluster_barrier_arrive_relaxed();
  }

  // Every thread calls this once, before any `send`.
  __device__ void await_team() const { __cluster_barrier_wait(); }

  template <class T>
  __device__ void send(int rank, T& shared, T value) const {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
    uint32_t to = remote(rank, __cvta_generic_to_shared(&shared));
    for (uint32_t word : words) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   :
                   : "r"(to), "r"(word), "r"(remote(rank, barrier()))
                   : "memory");
      to += 4;
    }
  }

  // Adds atomically, and counts as sending 8 bytes.
  __device__ void add(int rank, unsigned long long& shared, unsigned long long value) const {
    asm volatile(
        "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u64"
        " [%0], %1, [%2];"
        :
        : "r"(remote(rank, __cvta_generic_to_shared(&shared))), "l"(value),
          "r"(remote(rank, barrier()))
        : "memory");
  }

  __device__ void receive(int bytes) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   :
                   : "r"(barrier()), "r"(bytes)
                   : "memory");
    }
    for (uint32_t is_done = false; !is_done;) {
      asm volatile(
          "{ .reg .pred p;"
          "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
          "  selp.b32 %0, 1, 0, p; }"
          : "=r"(is_done)
          : "r"(barrier()), "r"(parity_)
          : "memory");
    }
    parity_ ^= 1;
  }

 private:
  __device__ static uint32_t barrier() {
    __shared__ uint64_t state;
    return __cvta_generic_to_shared(&state);
  }

  __device__ static uint32_t remote(int rank, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint32_t parity_ = 0;
};

#else

constexpr int kMinSize = 1;
constexpr int kPortableSize = 1;

__device__ inline void sync() { __syncthreads(); }

struct Mailbox {
  __device__ void await_team() const {}
  __device__ void receive(int) const { __syncthreads(); }
  __device__ void add(int, unsigned long long& sum, unsigned long long x) const { sum += x; }

  template <class T>
  __device__ void send(int, T& shared, T value) const {
    shared = value;
  }
};

#endif

// A whole warp sends `value` to every block.
template <class T>
__device__ void broadcast(const Mailbox& mailbox, T& shared, T value) {
  if (lane_index() < size()) mailbox.send(lane_index(), shared, value);
}

}  // namespace team
