// From logits to weights. Top-k, top-p and min-p come down to two thresholds.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "row.cuh"

// A row's settings, in a form in which no value is out of range.
struct Settings {
  bool is_greedy;  // Then `top_k` is 1.
  float scale;     // log2(e) / temperature.
  int top_k;       // 0 for none.
  float top_p;
  float min_p;

  // It has no branch, so that its four arguments are loaded at once.
  __device__ static Settings of(float temperature, int top_k, float top_p, float min_p, int size) {
    const bool is_greedy = !(temperature >= FLT_MIN);
    top_k = (top_k > 0) & (top_k < size) ? top_k : 0;
    return {is_greedy, __fdividef(M_LOG2E, fmaxf(temperature, FLT_MIN)), is_greedy ? 1 : top_k,
            fmaxf(fminf(top_p, 1), is_greedy), __saturatef(min_p)};
  }

  __device__ bool has_filter() const { return top_k > 0 || top_p < 1 || min_p > 0; }
  __device__ bool needs_whole_mass() const { return !has_filter() || (top_k == 0 && top_p < 1); }
};

// The stand-in for CUDA in the tests has no assembly, and leaves the first value.
__device__ inline float fast_exp2(float x) {
  float power = exp2f(x);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// `exp((x - best) / temperature)` for a logit that passes both thresholds, and else 0.
struct Weigh {
  float best;
  float scale;
  float min_logit;
  float min_weight;

  __device__ static Weigh unfiltered(float best, float scale) { return {best, scale, -FLT_MAX, 0}; }

  __device__ float operator()(float x) const {
    const float power = fast_exp2((x - best) * scale);
    const float weight = x == best ? 1 : power;
    return x >= min_logit && weight >= min_weight ? weight : 0;
  }

  template <int kCount>
  __device__ Values<kCount> operator()(Values<kCount> x) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x.at[i] = (*this)(x.at[i]);
    return x;
  }
};

template <class T>
struct WeighedRow : Row<const T> {
  Weigh weigh;

  template <int kCount>
  __device__ Values<kCount> load(int first) const {
    return weigh(Row<const T>::template load<kCount>(first));
  }
};

// What a row comes to.
struct Outcome {
  static constexpr int kUndecided = -1;

  Weigh weigh;
  float total;  // Of the weights.
  int token;
};

constexpr uint32_t kSignBit = 0x80000000;

// An integer that orders as `x` does, with NaN as -inf and -0 as 0.
__device__ inline uint32_t key_of(float x) {
  const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0);
  return bits & kSignBit ? ~bits : bits | kSignBit;
}

__device__ inline float value_of(uint32_t key) {
  return __uint_as_float(key & kSignBit ? key ^ kSignBit : ~key);
}
