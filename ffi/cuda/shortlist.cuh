// The quick way to a token, which the team's leader takes alone. Filters usually keep so few
// tokens that it can list them, one to a thread, by reading again only where the survey points.
#pragma once

#include "draw.cuh"
#include "survey.cuh"
#include "weights.cuh"

constexpr int kLargestShortlistK = kThreads / 2;
constexpr int kShortlistAim = 100;  // Without top-k. A floor for this many lets about 150 through.

struct Entry {
  float logit;
  int token;
};

// Up to a block's worth of items, in no set order. `count` goes on past that.
template <class T>
struct Bag {
  alignas(16) T items[kThreads];
  int count;

  __device__ bool has_overflowed() const { return count > kThreads; }

  __device__ void add(T item) {
    if (const int slot = atomicAdd(&count, 1); slot < kThreads) items[slot] = item;
  }
};

// Calls `visit(i)` for each `x[i]` that reaches `floor`, with no branch for the many that do not.
template <int kCount, class Visit>
__device__ void for_each_reaching(const float (&x)[kCount], float floor, Visit visit) {
  uint32_t hits = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) hits |= uint32_t{x[i] >= floor} << i;
  for (; hits; hits &= hits - 1) visit(__ffs(hits) - 1);
}

// Lists the logits that reach `floor`, and returns whether they fit.
template <class T>
__device__ bool gather(const Row<const T>& row, const Maxima& maxima, float floor,
                       Bag<Entry>& entries) {
  __shared__ Bag<int> firsts;  // Of the threads that saw any.
  if (threadIdx.x == 0) firsts.count = entries.count = 0;
  __syncthreads();
  for_each_reaching(maxima.in_block, floor, [&](int rank) { firsts.add(first_token_of(rank)); });
  __syncthreads();
  if (firsts.has_overflowed()) return false;

  // A few threads share the segments of each of those.
  constexpr int kSharers = 4;
  const int stride = team::warps() * kSegment;
#pragma unroll 1
  for (int i = threadIdx.x / kSharers; i < firsts.count; i += kThreads / kSharers) {
    const int start = firsts.items[i] + threadIdx.x % kSharers * stride;
#pragma unroll 1
    for (int first = start; first < row.size; first += kSharers * stride) {
      for_each_reaching(row.template load<kPerLane>(first).at, floor, [&](int j) {
        entries.add({row.data[first + offset_of(j)], first + offset_of(j)});
      });
    }
  }
  __syncthreads();
  return !entries.has_overflowed();
}

// The entries in two orders.
struct Sorted {
  float descending[kThreads];
  Entry by_token[kThreads];
  int ties[kThreads];

  // Each thread counts the entries before its own. Sign bits add up quicker than comparisons.
  __device__ void fill(const Bag<Entry>& entries) {
    Entry own = {-INFINITY, 0};
    uint32_t larger = threadIdx.x, earlier = threadIdx.x;
    if (threadIdx.x < entries.count) {
      own = entries.items[threadIdx.x];
      larger = earlier = 0;
#pragma unroll 8
      for (int i = 0; i < entries.count; ++i) {
        larger += __float_as_uint(own.logit - entries.items[i].logit) >> 31;
        earlier += static_cast<uint32_t>(entries.items[i].token - own.token) >> 31;
      }
    }
    ties[threadIdx.x] = 0;
    __syncthreads();
    descending[larger + atomicAdd(&ties[larger], 1)] = own.logit;
    by_token[earlier] = own;
    __syncthreads();
  }
};

// Filters and draws among the logits that reach `floor`. It is undecided if they do not fit, or
// if the filters may keep others. `whole` is the outcome so far.
template <class T>
__device__ Outcome draw_from_shortlist(const Row<const T>& row, const Settings& settings,
                                       float2 uniform, const Maxima& maxima, float floor,
                                       const Outcome& whole) {
  __shared__ Bag<Entry> entries;
  __shared__ Sorted sorted;
  if (!gather(row, maxima, floor, entries)) return whole;
  sorted.fill(entries);
  const auto nth_largest = [&](int n) { return sorted.descending[min(n, entries.count - 1)]; };

  Weigh weigh = whole.weigh;
  if (settings.top_k > 0) weigh.min_logit = nth_largest(settings.top_k - 1);
  if (settings.top_p < 1) {
    const float weight = weigh(sorted.descending[threadIdx.x]);
    const Scan<float> scan = block_scan(weight);
    const float goal = settings.top_p * (settings.top_k > 0 ? scan.total : whole.total);
    weigh.min_weight = weigh(nth_largest(__syncthreads_count(scan.before + weight < goal)));
  }
  weigh.min_weight = fmaxf(weigh.min_weight, settings.min_p);
  if (settings.top_k == 0 && floor > -FLT_MAX && weigh(nth_largest(kThreads)) > 0) return whole;

  const Entry own = sorted.by_token[threadIdx.x];
  const Pick any = pick(Values<1>{weigh(own.logit)}, Fraction{uniform.x});
  const bool is_in_segment = own.token / kSegment == sorted.by_token[any.index].token / kSegment;
  const Pick one = pick(Values<1>{is_in_segment ? weigh(own.logit) : 0}, Fraction{uniform.y});
  return {weigh, any.total, sorted.by_token[one.index].token};
}

// What the leader can make of the survey. If undecided, it is what the team needs to go on: the
// best logit, and either a floor for top-k or the mass of the whole row.
template <class T>
__device__ Outcome draw_alone(const Row<const T>& row, const Settings& settings, float2 uniform) {
  const Maxima maxima;
  const Weigh weigh = Weigh::unfiltered(maxima.best(), settings.scale);
  Outcome outcome = {weigh, 0, Outcome::kUndecided};
  if (weigh.best == -INFINITY) return {weigh, 0, 0};

  if (settings.needs_whole_mass()) {
    const auto mass_of = [&](int i) { return segment_sum(i) * weigh(segment_best(i)); };
    const Pick segment = pick_segment(row.size, mass_of, uniform.x);
    if (!settings.has_filter()) {
      const int token = pick_token(WeighedRow<T>{row, weigh}, segment.index, Fraction{uniform.y});
      return {weigh, segment.total, token};
    }
    outcome.total = segment.total;
    const bool keeps_too_many = settings.top_p * outcome.total > kThreads && settings.min_p == 0;
    if (keeps_too_many) return outcome;
  }
  const float floor = maxima.floor(settings.top_k > 0 ? settings.top_k : kShortlistAim, weigh.best);
  if (settings.top_k > 0) outcome.weigh.min_logit = floor;
  if (settings.top_k > kLargestShortlistK) return outcome;
  return draw_from_shortlist(row, settings, uniform, maxima, floor, outcome);
}
