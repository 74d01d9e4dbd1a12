// The general way to a token, for filters that keep many: the whole team searches for each
// threshold.
#pragma once

#include <type_traits>

#include "draw.cuh"
#include "select.cuh"
#include "weights.cuh"

// Counts logits. Keys leave out the bits that `T` does not have, so that ties take no more passes.
template <class T>
struct ByCount {
  static constexpr int kUnusedBits = std::is_same_v<T, Bfloat16>  ? 16
                                     : std::is_same_v<T, Float16> ? 13
                                                                  : 0;

  int k;

  __device__ uint32_t key(float x) const { return key_of(x) >> kUnusedBits; }
  __device__ float lowest_with(uint32_t key) const { return value_of(key << kUnusedBits); }
  __device__ Mass mass(uint32_t) const { return 1; }
  __device__ Mass goal(Mass total) const { return min(Mass(k), total); }

  __device__ Range<float> values_around(Range<uint32_t> keys) const {
    return {lowest_with(keys.low), fminf(lowest_with(keys.high + 1), INFINITY)};
  }
};

// Sums weights, in fixed point. Their bits are the keys: those are close to linear in the logit,
// which spreads a row over the bins.
struct ByWeight {
  static constexpr float kUnitsInWhole = 0x1p40f;

  Weigh weigh;
  float p;
  float whole;  // The mass that `p` is a share of, or 0 if that is all in the range.
  float units = kUnitsInWhole / fmaxf(whole, 1);

  __device__ uint32_t key(float x) const { return __float_as_uint(weigh(x)); }
  __device__ Mass mass(uint32_t key) const { return __float2ull_rn(__uint_as_float(key) * units); }

  __device__ Mass goal(Mass total) const {
    const double share = double{p} * (whole > 0 ? double{whole} * units : total);
    return min(max(__double2ull_ru(share), Mass{1}), total);
  }

  __device__ Range<float> values_around(Range<uint32_t> keys) const {
    constexpr float kMargin = 1e-4;  // Far more than the errors of the logarithm and the power.
    const auto gap = [&](uint32_t key, float margin) {
      return (__log2f(__uint_as_float(key)) + margin) / weigh.scale;
    };
    return {fmaxf(__fadd_rd(weigh.best, gap(keys.low, -kMargin)), weigh.min_logit),
            __fadd_ru(weigh.best, gap(keys.high, kMargin))};
  }
};

// Goes on from what `draw_alone` left undecided. Every block gets the outcome.
template <class T>
__device__ Outcome draw_together(const Row<const T>& row, const Settings& settings, float2 uniform,
                                 float own_max, const Outcome& undecided, team::Mailbox& mailbox) {
  const Histogram histogram;
  Recent recent;
  team::sync();

  Weigh weigh = undecided.weigh;
  if (settings.top_k > 0) {
    const ByCount<T> order = {settings.top_k};
    const Range<uint32_t> keys = {order.key(weigh.min_logit), order.key(weigh.best)};
    weigh.min_logit =
        order.lowest_with(select(row, own_max, order, keys, histogram, recent, mailbox));
  }
  if (settings.top_p < 1) {
    const ByWeight order = {weigh, settings.top_p, undecided.total};
    // The tokens that are lighter than this hold less between them than top-p drops.
    const float negligible = (1 - settings.top_p) * undecided.total / (2 * row.size);
    const float lightest = fmaxf(fmaxf(negligible, weigh(weigh.min_logit)), 1 / order.units);
    const Range<uint32_t> keys = {__float_as_uint(lightest), __float_as_uint(1)};
    weigh.min_weight =
        __uint_as_float(select(row, own_max, order, keys, histogram, recent, mailbox));
  }
  weigh.min_weight = fmaxf(weigh.min_weight, settings.min_p);
  team::sync();  // Every block has its last boundary before any sums are sent to it.

  const WeighedRow<T> weights = {row, weigh};
  const Pick segment = sum_and_pick_segment(weights, weigh(own_max) > 0, uniform.x, mailbox);
  return {weigh, segment.total, pick_token(weights, segment.index, Fraction{uniform.y})};
}
