// What a server does to logits around sampling: penalties before, and log-probabilities after.

#include "batch.cuh"
#include "shortlist.cuh"
#include "survey.cuh"

namespace {

constexpr int kSlice = kWarps * kSegment;

struct History {
  const int* tokens;
  int length;

  // Calls `visit` with the place of each of the row's tokens that lies in the slice from `first`.
  template <class Visit>
  __device__ void each_in_slice(int64_t row, int first, Visit visit) const {
#pragma unroll 8
    for (int i = threadIdx.x; i < length; i += kThreads) {
      const uint32_t place = static_cast<uint32_t>(__ldg(tokens + row * length + i)) - first;
      if (place < kSlice) visit(place);
    }
  }
};

struct Penalties {
  History prompt, output;
  PerRow<float> repetition, frequency, presence;
};

// A block has one slice of a row, and counts its tokens while their logits are on the way.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    apply_penalties(const T* logits, int size, int slices, Penalties given, float* results) {
  alignas(16) __shared__ uint32_t seen[kSlice];  // Twice the count, and 1 for the prompt.
  const int64_t row = blockIdx.x / slices;
  const int slice = blockIdx.x % slices * kSlice, own = first_token_of(0);
  Values<kPerLane> x = Row<const T>{logits + row * size, size}.template load<kPerLane>(slice + own);
  const float factor = given.repetition[row] > 0 ? given.repetition[row] : 1;
  const float frequency = given.frequency[row], presence = given.presence[row];

#pragma unroll
  for (int i = 0; i < kPerLane; ++i) seen[own + offset_of(i)] = 0;
  __syncthreads();
  given.prompt.each_in_slice(row, slice, [&](int place) { atomicOr(&seen[place], 1u); });
  given.output.each_in_slice(row, slice, [&](int place) { atomicAdd(&seen[place], 2u); });
  __syncthreads();

  const float inverse = 1 / factor;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t times = seen[own + offset_of(i)];
    if (times > 0) x.at[i] *= x.at[i] > 0 ? inverse : factor;
    if (times > 1) x.at[i] -= frequency * (times / 2) + presence;
  }
  Row<float>{results + row * size, size}.store(slice + own, x);
}

struct LogProbs {
  int top;
  float* logprob;
  int* rank;
  float* top_logprobs;
  int* top_tokens;
};

// NaN counts as -inf, and +inf as the largest float.
__device__ inline float cleaned(float x) { return fminf(fmaxf(x, -INFINITY), FLT_MAX); }

// Counts, during the survey, the logits that reach a token's own.
struct Rank {
  float own;
  int count = 0;

  __device__ static int& of_warp(int warp) {
    __shared__ int counts[team::kPortableSize * kWarps];
    return counts[warp];
  }

  __device__ void see(const Values<kPerLane>& x) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) count += x.at[i] >= own;
  }

  __device__ int send(const team::Mailbox& mailbox) const {
    const int sum = __reduce_add_sync(kAllLanes, count);
    if (lane_index() == 0) mailbox.send(team::kLeader, of_warp(team::warp()), sum);
    return team::warps() * sizeof(int);
  }

  __device__ int total() const {
    return block_scan(threadIdx.x < team::warps() ? of_warp(threadIdx.x) : 0).total;
  }
};

// An integer that is larger for a likelier token, and among equals for a lower id.
__device__ inline uint64_t order_of(Entry entry) {
  return uint64_t{key_of(cleaned(entry.logit))} << 32 | ~static_cast<uint32_t>(entry.token);
}

// The likeliest of the first `size` tokens that comes after `last` in that order.
template <class T>
__device__ uint64_t next_after(const T* logits, int size, uint64_t last) {
  uint64_t own = 0;
  for (int token = threadIdx.x; token < size; token += kThreads) {
    const uint64_t order = order_of({logits[token], token});
    if (order < last && order > own) own = order;
  }
  __syncthreads();
  const uint32_t high = block_max(own >> 32);
  __syncthreads();
  return uint64_t{high} << 32 | block_max(own >> 32 == high ? own : 0);
}

// Calls `write(place, token)` for the `top` likeliest. They are on the survey's shortlist, unless
// hundreds tie, or too few are above -inf. Those take a search each.
template <class T, class Write>
__device__ void list_top(const Row<const T>& row, const Maxima& maxima, float best, int top,
                         Write write) {
  __shared__ Bag<Entry> entries;
  __shared__ uint64_t orders[kThreads];
  const bool fits = gather(row, maxima, fminf(maxima.floor(top, best), FLT_MAX), entries);
  const int count = fits ? entries.count : 0;
  if (threadIdx.x < count) orders[threadIdx.x] = order_of(entries.items[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x < count) {
    int place = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) place += orders[i] > orders[threadIdx.x];
    if (place < top) write(place, entries.items[threadIdx.x]);
  }
  uint64_t last = fits ? order_of({-INFINITY, 0}) + 1 : UINT64_MAX;
  for (int place = count; place < top; ++place) {
    last = next_after(row.data, fits ? top : row.size, last);
    if (threadIdx.x == 0) write(place, Entry{value_of(last >> 32), static_cast<int>(~last)});
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    token_logprobs(const T* logits, int size, const int* tokens, LogProbs results) {
  const int64_t i = team::row();
  const Row<const T> row = {logits + i * size, size};
  team::Mailbox mailbox;
  const int token = tokens[i];
  Rank rank = {token >= 0 && token < size ? cleaned(row.data[token]) : -INFINITY};
  const Settings settings = Settings::of(1, 0, 1, 0, size);
  survey(row, settings, mailbox, rank);
  if (team::rank() != team::kLeader) return;

  const Maxima maxima;
  const Weigh weigh = Weigh::unfiltered(maxima.best(), settings.scale);
  float mass = 0;
  for (int segment = threadIdx.x; segment < segments_in(size); segment += kThreads) {
    mass += segment_sum(segment) * weigh(segment_best(segment));
  }
  const float best = fmaxf(cleaned(weigh.best), -FLT_MAX);
  const float log_total = logf(fmaxf(block_scan(mass).total, 0.5f));
  const int reached = rank.total();
  if (threadIdx.x == 0) {
    results.logprob[i] = rank.own - best - log_total;
    results.rank[i] = rank.own == -INFINITY ? size : reached;
  }
  if (results.top == 0) return;
  list_top(row, maxima, weigh.best, results.top, [&](int place, Entry entry) {
    results.top_logprobs[i * results.top + place] = cleaned(entry.logit) - best - log_total;
    results.top_tokens[i * results.top + place] = entry.token;
  });
}

ffi::Error history_of(const char* name, Ints tokens, int64_t rows, History& history) {
  RETURN_IF_FAILED(expect(tokens.dimensions().size() == 2, name, "have two axes"));
  history = {tokens.typed_data(), static_cast<int>(tokens.dimensions()[1])};
  return expect_shape(name, tokens, {rows, history.length});
}

ffi::Error penalties(cudaStream_t stream, ffi::AnyBuffer logits, Ints prompt_tokens,
                     Ints output_tokens, Floats repetition, Floats frequency, Floats presence,
                     ffi::Result<Floats> results) {
  RETURN_IF_FAILED(expect_logits(logits));
  const int64_t rows = logits.dimensions()[0];
  const int size = logits.dimensions()[1], slices = (size + kSlice - 1) / kSlice;
  RETURN_IF_FAILED(expect(rows * slices <= INT32_MAX, "logits", "have fewer rows"));
  RETURN_IF_FAILED(expect_shape("the result", *results, {rows, size}));
  Penalties given;
  RETURN_IF_FAILED(history_of("prompt_tokens", prompt_tokens, rows, given.prompt));
  RETURN_IF_FAILED(history_of("output_tokens", output_tokens, rows, given.output));
  RETURN_IF_FAILED(given.repetition.bind("repetition", repetition, rows));
  RETURN_IF_FAILED(given.frequency.bind("frequency", frequency, rows));
  RETURN_IF_FAILED(given.presence.bind("presence", presence, rows));
  return with_logits(logits, [&](auto data) {
    return launch(apply_penalties<ElementOf<decltype(data)>>, dim3(rows * slices), kThreads, stream,
                  data, size, slices, given, results->typed_data());
  });
}

ffi::Error logprobs(cudaStream_t stream, ffi::AnyBuffer logits, Ints tokens,
                    ffi::Result<Floats> logprob, ffi::Result<Ints> rank,
                    ffi::Result<Floats> top_logprobs, ffi::Result<Ints> top_tokens) {
  RETURN_IF_FAILED(expect_logits(logits));
  const int64_t rows = logits.dimensions()[0];
  const int size = logits.dimensions()[1], top = top_tokens->element_count() / rows;
  RETURN_IF_FAILED(expect(top <= std::min(size, kLargestShortlistK), "top", "be at most 128"));
  RETURN_IF_FAILED(expect_shape("tokens", tokens, {rows}));
  RETURN_IF_FAILED(expect_shape("logprob", *logprob, {rows}));
  RETURN_IF_FAILED(expect_shape("rank", *rank, {rows}));
  RETURN_IF_FAILED(expect_shape("top_logprobs", *top_logprobs, {rows, top}));
  const LogProbs results = {top, logprob->typed_data(), rank->typed_data(),
                            top_logprobs->typed_data(), top_tokens->typed_data()};
  return with_logits(logits, [&](auto data) {
    return launch(token_logprobs<ElementOf<decltype(data)>>, teams_for_survey(rows, size), kThreads,
                  stream, data, size, tokens.typed_data(), results);
  });
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_apply_penalties, penalties,
               .Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Ints>()
               .Arg<Floats>().Arg<Floats>().Arg<Floats>()
               .Ret<Floats>());

DEFINE_HANDLER(pallas_ops_token_logprobs, logprobs,
               .Arg<ffi::AnyBuffer>().Arg<Ints>()
               .Ret<Floats>().Ret<Ints>().Ret<Floats>().Ret<Ints>());
