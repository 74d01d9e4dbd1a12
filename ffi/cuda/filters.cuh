// Temperature, top-k, top-p and min-p, reduced to two thresholds on a row of logits.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "row.cuh"
#include "select.cuh"
#include "team.cuh"

struct Settings {
  float temperature;
  int top_k;
  float top_p;
  float min_p;
};

// A row's weights: `exp((x - best) / temperature)` where a logit passes the filters, else 0.
template <class T>
struct Filtered {
  const T* logits;
  int size;
  float best;
  float scale;
  float min_logit;
  float min_weight;
  bool is_greedy;  // The best logits then have weight 1, and the first of them is wanted.

  __device__ float weight(float x) const {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"((x - best) * scale));
    const float w = x == best ? 1 : power;
    return x >= min_logit && w >= min_weight ? w : 0;
  }

  template <int kCount>
  __device__ Values<kCount> load(int first) const {
    Values<kCount> x = Row<const T>{logits, size}.template load<kCount>(first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x.at[i] = weight(x.at[i]);
    return x;
  }
};

// Counts logits. Keys leave out the bits that `T` does not have, so that ties take no more passes.
template <class T>
struct TopK {
  static constexpr int kUnusedBits =
      std::is_same_v<T, Bfloat16> ? 16 : std::is_same_v<T, Float16> ? 13 : 0;
  static constexpr uint32_t kSign = 0x80000000;

  int k;

  __device__ static uint32_t key(float x) {
    const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0);  // Neither NaN nor -0.
    return (bits & kSign ? ~bits : bits | kSign) >> kUnusedBits;
  }

  __device__ static float logit(uint32_t key) {
    key <<= kUnusedBits;
    return __uint_as_float(key & kSign ? key ^ kSign : ~key >> kUnusedBits << kUnusedBits);
  }

  __device__ Mass mass(uint32_t) const { return 1; }
  __device__ Mass goal(Mass total) const { return min(Mass(k), total); }
};

// Sums weights, in units of 2**-40. Their bits are the keys: those are close to linear in the
// logit, which spreads a row over the bins.
template <class T>
struct TopP {
  static constexpr float kUnit = 0x1p-40f;

  Filtered<T> filtered;
  float p;

  __device__ uint32_t key(float x) const { return __float_as_uint(filtered.weight(x)); }
  __device__ Mass mass(uint32_t key) const { return __uint_as_float(key) * (1 / kUnit); }
  __device__ Mass goal(Mass total) const { return max(__double2ull_ru(double{p} * total), Mass{1}); }
};

// The keys of the best logit, and of a floor that at least `k` logits reach. The floor comes from
// the threads' maxima alone, and for a small `k` leaves few of them anything to read again.
template <class T>
__device__ KeyRange bracket(float own_max, int k) {
  __shared__ uint32_t best_of[team::kMaxSize * kWarps], floor_of[team::kMaxSize * kWarps];
  const int warps = team::warps();

  // A warp vouches for `depth` logits at or above its floor. Half the warps are then enough.
  const int depth = min(max(2 * k + warps - 1, warps) / warps, kWarpSize);
  const uint32_t own = TopK<T>::key(own_max), best = __reduce_max_sync(kAllLanes, own);
  uint32_t floor = best;
  for (int i = 1; i < depth; ++i) floor = __reduce_max_sync(kAllLanes, own < floor ? own : 0);
  team::await();
  team::broadcast(best_of[team::warp()], best);
  team::broadcast(floor_of[team::warp()], floor);
  team::sync();

  KeyRange range = {0, 0};
  for (int i = lane_index(); i < warps; i += kWarpSize) range.high = max(range.high, best_of[i]);
  range.high = __reduce_max_sync(kAllLanes, range.high);
  if (k == 0) return range;

  int reached = 0;
  if (threadIdx.x < warps) {
    floor = floor_of[threadIdx.x];
#pragma unroll 8
    for (int i = 0; i < warps; ++i) reached += floor_of[i] >= floor;
  }
  range.low = max(block_max(reached * depth >= k ? floor : 0), TopK<T>::key(-INFINITY) + 1);
  return range;
}

template <class T>
struct FilteredRow {
  Filtered<T> weights;
  bool has_mass;  // Among this thread's own logits.
};

template <class T>
__device__ FilteredRow<T> filter(const Row<const T>& row, Settings settings) {
  team::announce();
  Histogram histogram;
  float own_max = -INFINITY;
  for_own_segments(row.size, [&](int first) {
    const Values<kPerLane> x = row.template load<kPerLane>(first);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) own_max = fmaxf(own_max, x.at[i]);
  });

  const int k = settings.top_k > 0 && settings.top_k < row.size ? settings.top_k : 0;
  const KeyRange top = bracket<T>(own_max, k);
  const float best = TopK<T>::logit(top.high);
  constexpr float kLog2E = 1.4426950408889634f;
  Filtered<T> weights = {row.data, row.size, best, kLog2E / settings.temperature, -FLT_MAX, 0};

  weights.is_greedy = !(settings.temperature >= FLT_MIN) || best == -INFINITY;
  if (weights.is_greedy) {
    weights.min_logit = fmaxf(best, -FLT_MAX);
  } else {
    if (k > 0) {
      weights.min_logit = TopK<T>::logit(select(row, own_max, TopK<T>{k}, top, histogram));
    }
    if (settings.top_p < 1) {
      const TopP<T> order = {weights, fmaxf(settings.top_p, 0)};
      const float lightest = fmaxf(weights.weight(weights.min_logit), order.kUnit);
      const KeyRange range = {__float_as_uint(lightest), __float_as_uint(1)};
      weights.min_weight = __uint_as_float(select(row, own_max, order, range, histogram));
    }
    weights.min_weight = fminf(fmaxf(weights.min_weight, settings.min_p), 1);
  }
  return {weights, weights.weight(own_max) > 0};
}
